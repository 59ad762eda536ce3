//! Which nodes a profile applies to.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// Taints that announce a node's removal.
const LEAVING_TAINTS: [&str; 3] = [
    "node.kubernetes.io/unschedulable",
    "karpenter.sh/disrupted",
    "ToBeDeletedByClusterAutoscaler",
];

/// What Kubernetes says about this node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRole {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
}

impl NodeRole {
    /// Whether the node is cordoned, or an autoscaler is about to remove it.
    pub fn is_draining(&self) -> bool {
        self.unschedulable || self.taints.iter().any(|t| LEAVING_TAINTS.contains(&t.key.as_str()))
    }
}

/// A taint on the node. `value` is empty when it has none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// Conditions on a node, all of which must hold. With none, every node matches.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Match {
    /// Labels that the node has, with exactly these values.
    pub labels: BTreeMap<String, String>,
    /// Requirements on labels, as in a node selector's `matchExpressions`.
    pub label_expressions: Vec<Requirement>,
    /// Taints that the node has.
    pub taints: Vec<TaintMatch>,
    /// Tags that the instance has. Values may use `*` and `?`.
    pub ec2_tags: BTreeMap<String, String>,
    /// Instance types, one of which is the node's. They may use `*` and `?`.
    pub instance_types: Vec<String>,
}

/// A requirement on one label.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "UncheckedRequirement")]
pub struct Requirement {
    key: String,
    operator: Operator,
    values: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct UncheckedRequirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

/// How a requirement compares a label with its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

impl TryFrom<UncheckedRequirement> for Requirement {
    type Error = String;

    fn try_from(unchecked: UncheckedRequirement) -> Result<Self, String> {
        let UncheckedRequirement { key, operator, values } = unchecked;
        let (valid, needs) = match operator {
            Operator::In | Operator::NotIn => (!values.is_empty(), "at least one value"),
            Operator::Exists | Operator::DoesNotExist => (values.is_empty(), "no values"),
            Operator::Gt | Operator::Lt => {
                (matches!(&values[..], [n] if n.parse::<i64>().is_ok()), "one integer value")
            }
        };
        if valid {
            Ok(Self { key, operator, values })
        } else {
            Err(format!("the operator {operator:?} takes {needs}"))
        }
    }
}

impl Requirement {
    fn holds(&self, labels: &BTreeMap<String, String>) -> bool {
        let label = labels.get(&self.key);
        let listed = label.is_some_and(|value| self.values.contains(value));
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let numbers = number(label).zip(number(self.values.first()));
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => label.is_some(),
            Operator::DoesNotExist => label.is_none(),
            Operator::Gt => numbers.is_some_and(|(label, bound)| label > bound),
            Operator::Lt => numbers.is_some_and(|(label, bound)| label < bound),
        }
    }
}

/// A taint to look for. What is left out matches anything.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TaintMatch {
    pub key: String,
    pub value: Option<String>,
    pub effect: Option<TaintEffect>,
}

/// What a taint does to pods that do not tolerate it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl TaintMatch {
    fn matches(&self, taint: &Taint) -> bool {
        self.key == taint.key
            && self.value.as_ref().is_none_or(|value| *value == taint.value)
            && self.effect.is_none_or(|effect| format!("{effect:?}") == taint.effect)
    }
}

impl Match {
    /// The reasons why the node matches, or `None` if it does not. While Kubernetes has said
    /// nothing about the node, no condition on labels or taints holds, not even a negative one.
    pub(crate) fn reasons(
        &self,
        instance_type: &str,
        tags: &BTreeMap<String, String>,
        node: Option<&NodeRole>,
    ) -> Option<Vec<String>> {
        let labels = self.labels.iter().map(|(key, value)| {
            (node?.labels.get(key)? == value).then(|| format!("label {key}={value}"))
        });
        let expressions = self.label_expressions.iter().map(|requirement| {
            let Requirement { key, operator, values } = requirement;
            let reason = format!("label {key} {operator:?} {}", values.join(","));
            requirement.holds(&node?.labels).then(|| reason.trim_end().to_owned())
        });
        let taints = self.taints.iter().map(|wanted| {
            node?.taints.iter().any(|t| wanted.matches(t)).then(|| format!("taint {}", wanted.key))
        });
        let tags = self.ec2_tags.iter().map(|(key, pattern)| {
            let value = tags.get(key)?;
            WildMatch::new(pattern).matches(value).then(|| format!("EC2 tag {key}={value}"))
        });
        let instance_type = (!self.instance_types.is_empty()).then(|| {
            let fits = |pattern: &String| {
                WildMatch::new_case_insensitive(pattern.trim()).matches(instance_type)
            };
            self.instance_types.iter().any(fits).then(|| format!("instance type {instance_type}"))
        });
        labels.chain(expressions).chain(taints).chain(tags).chain(instance_type).collect()
    }
}
