//! Labels, and the selectors that match them.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

/// An object's labels, in little memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl Labels {
    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        let place = self.0.binary_search_by(|(other, _)| (**other).cmp(key)).ok()?;
        Some(&self.0[place].1)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        Self(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

/// A label selector. One with no requirement matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "Written")]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Written {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<Requirement>,
}

impl From<Written> for Selector {
    fn from(Written { match_labels, match_expressions }: Written) -> Self {
        let equals =
            |(key, value)| Requirement { key, operator: Operator::In, values: vec![value] };
        Self(match_labels.into_iter().map(equals).chain(match_expressions).collect())
    }
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, operator, values }| {
            let value = labels.get(key);
            let is_listed = || value.is_some_and(|value| values.iter().any(|other| other == value));
            match operator {
                Operator::In => is_listed(),
                Operator::NotIn => !is_listed(),
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        })
    }

    /// A key that everything it matches has, with one of these values.
    pub fn required_label(&self) -> Option<(&str, &[String])> {
        let required = self.0.iter().find(|requirement| requirement.operator == Operator::In)?;
        Some((&required.key, &required.values))
    }
}

/// As kubectl's `--selector` takes it.
impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text =
            |Requirement { key, operator, values }: &Requirement| match (operator, &values[..]) {
                (Operator::In, [value]) => format!("{key}={value}"),
                (Operator::In, _) => format!("{key} in ({})", values.join(",")),
                (Operator::NotIn, _) => format!("{key} notin ({})", values.join(",")),
                (Operator::Exists, _) => key.clone(),
                (Operator::DoesNotExist, _) => format!("!{key}"),
            };
        formatter.write_str(&self.0.iter().map(text).collect::<Vec<_>>().join(","))
    }
}
