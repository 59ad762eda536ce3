//! Reads a policy of any kind. What cannot be read, or is too large, fails closed.

use serde_json::Value;

use crate::{
    budget::ITEMS_PER_POLICY,
    cluster_policy, network_policy,
    policy::{Identity, Policy},
    read::count_items,
};

/// A flaw can quote the policy, so it is cut to what an Event can hold.
const MAX_FLAW_BYTES: usize = 900;

/// With the value `audit`, this annotation has a policy audited and not enforced.
pub const MODE_ANNOTATION: &str = "podlane.io/policy-mode";

impl Policy {
    /// Reads the `spec` of an object, which is `Value::Null` if the object could not be parsed. `mode` is
    /// the value of its [`MODE_ANNOTATION`].
    pub fn read(identity: Identity, spec: &Value, mode: Option<&str>) -> Self {
        let mut flaws = Vec::new();
        let spec = if identity.kind.is_namespaced() {
            let namespace = identity.namespace.as_deref().unwrap_or_default();
            network_policy::read(namespace, spec, &mut flaws)
        } else {
            cluster_policy::read(spec, &mut flaws)
        };
        if spec.ingress.iter().flatten().any(|rule| rule.domain_names().next().is_some()) {
            flaws.push("an ingress rule has domain names, which match no client".into());
        }
        let is = |name: &str| mode.is_some_and(|mode| mode.trim().eq_ignore_ascii_case(name));
        if let Some(other) = mode.filter(|_| !is("audit") && !is("enforce")) {
            flaws.push(format!(
                "it is enforced, because its {MODE_ANNOTATION} is neither audit nor enforce, but {other:?}"
            ));
        }
        flaws.dedup();
        let mut flaw = flaws.join("; ");
        flaw.truncate(flaw.floor_char_boundary(MAX_FLAW_BYTES));
        flaw.shrink_to_fit();
        let items = ITEMS_PER_POLICY + spec.subject.items() + count_items(&spec);
        Self {
            identity,
            flaw: (!flaw.is_empty()).then_some(flaw),
            is_audited: is("audit"),
            spec,
            items,
        }
    }
}
