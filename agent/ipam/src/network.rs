//! Networks: subnets and security groups for the pods of some namespaces.

use std::{collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{SecurityGroupId, SubnetId};

const LONGEST_NAME: usize = 32;

/// A network's name, which is also in its ENIs' tags and its pods' veth aliases.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, with = "String")]
pub struct NetworkName([u8; LONGEST_NAME]);

impl FromStr for NetworkName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if !is_plain || !(1..=LONGEST_NAME).contains(&name.len()) {
            return Err(format!(
                "{text:?} is no network's name, which has 1 to {LONGEST_NAME} letters, digits and hyphens"
            ));
        }
        let mut bytes = [0; LONGEST_NAME];
        bytes[..name.len()].copy_from_slice(name.as_bytes());
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for NetworkName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<NetworkName> for String {
    fn from(name: NetworkName) -> Self {
        name.0.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect()
    }
}

impl fmt::Display for NetworkName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&String::from(*self))
    }
}

impl fmt::Debug for NetworkName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// The pods of its namespaces get their addresses from ENIs of its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    pub name: NetworkName,
    pub namespaces: Namespaces,
    pub subnets: Subnets,
    /// Default: those of the node's primary ENI.
    #[serde(default)]
    pub security_groups: Vec<SecurityGroupId>,
}

/// A namespace matches if it is named, or if it has all the labels.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Namespaces {
    pub names: Vec<String>,
    /// Whoever may label a namespace then chooses its network.
    pub labels: BTreeMap<String, String>,
}

/// One or more subnets for each zone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub enum Subnets {
    Listed(Vec<SubnetId>),
    /// Those that have all these tags.
    Tagged {
        tags: BTreeMap<String, String>,
    },
}

/// A derived reading would not say which id is wrong.
impl<'de> Deserialize<'de> for Subnets {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::{MapAccess, SeqAccess, Visitor, value};

        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Tagged {
            tags: BTreeMap<String, String>,
        }
        struct EitherForm;
        impl<'de> Visitor<'de> for EitherForm {
            type Value = Subnets;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a list of subnets' ids, or {tags: {KEY: VALUE}}")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<Subnets, A::Error> {
                Vec::deserialize(value::SeqAccessDeserializer::new(ids)).map(Subnets::Listed)
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Subnets, A::Error> {
                Tagged::deserialize(value::MapAccessDeserializer::new(fields))
                    .map(|it| Subnets::Tagged { tags: it.tags })
            }
        }
        deserializer.deserialize_any(EitherForm)
    }
}

impl Subnets {
    pub fn include(&self, id: &SubnetId, its_tags: &BTreeMap<String, String>) -> bool {
        match self {
            Self::Listed(ids) => ids.contains(id),
            Self::Tagged { tags } => has_all(its_tags, tags),
        }
    }
}

/// Nothing has all of no pairs, so an empty selector selects nothing.
fn has_all(own: &BTreeMap<String, String>, wanted: &BTreeMap<String, String>) -> bool {
    !wanted.is_empty() && wanted.iter().all(|(key, value)| own.get(key) == Some(value))
}

/// A network that selects by labels comes first, and the namespace's labels are not known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LabelsUnknown;

impl Network {
    /// The first of `networks` that a namespace matches. Without one, its pods use the node's ordinary ENIs.
    pub fn of(
        networks: &[Self],
        namespace: &str,
        labels: Option<&BTreeMap<String, String>>,
    ) -> Result<Option<NetworkName>, LabelsUnknown> {
        for Self { name, namespaces, .. } in networks {
            let is_named =
                namespaces.names.iter().any(|it| it.trim().eq_ignore_ascii_case(namespace));
            if is_named
                || (!namespaces.labels.is_empty()
                    && has_all(labels.ok_or(LabelsUnknown)?, &namespaces.labels))
            {
                return Ok(Some(*name));
            }
        }
        Ok(None)
    }

    /// A network that has left the settings. No ENI suits it, so each goes with its last pod.
    pub fn removed(name: NetworkName) -> Self {
        Self {
            name,
            namespaces: Namespaces::default(),
            subnets: Subnets::Listed(Vec::new()),
            security_groups: Vec::new(),
        }
    }

    /// What is wrong with it, if anything is.
    pub fn mistake(&self) -> Option<&'static str> {
        let has_subnets = match &self.subnets {
            Subnets::Listed(ids) => !ids.is_empty(),
            Subnets::Tagged { tags } => !tags.is_empty(),
        };
        let is_namespace = |name: &String| {
            let name = name.trim();
            (1..=63).contains(&name.len())
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
        };
        let is_label = |(key, value): (&String, &String)| {
            !key.is_empty()
                && key
                    .chars()
                    .chain(value.chars())
                    .all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it))
        };
        [
            (
                self.namespaces == Namespaces::default(),
                "selects no namespace; give it names or labels",
            ),
            (
                !self.namespaces.names.iter().all(is_namespace),
                "has a name that no namespace can have",
            ),
            (
                !self.namespaces.labels.iter().all(is_label),
                "has a label that no namespace can have",
            ),
            (!has_subnets, "has no subnet; list their ids, or give their tags"),
            (
                self.security_groups.len() > 16,
                "has more than the 16 security groups that an ENI can have",
            ),
        ]
        .into_iter()
        .find_map(|(is_so, text)| is_so.then_some(text))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_first_match_applies_and_unknown_labels_decide_nothing() {
        let network = |name, namespaces| {
            from_value(json!({"name": name, "namespaces": namespaces, "subnets": []})).unwrap()
        };
        let all = [
            network("a", json!({"names": [" Pay"]})),
            network("b", json!({"labels": {"tier": "pci"}})),
            network("c", json!({"names": ["late"]})),
        ];
        let (pci, none) =
            (from_value(json!({"tier": "pci", "more": "x"})).unwrap(), BTreeMap::new());
        let named = |name: &str| Ok(name.parse().ok());
        for (namespace, labels, expected) in [
            ("pay", None, named("a")),
            ("pay", Some(&pci), named("a")),
            ("late", Some(&pci), named("b")),
            ("late", Some(&none), named("c")),
            ("late", None, Err(LabelsUnknown)),
            ("other", Some(&none), Ok(None)),
        ] {
            assert_eq!(Network::of(&all, namespace, labels), expected, "{namespace} {labels:?}");
        }
    }
}
