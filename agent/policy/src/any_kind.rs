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

impl Policy {
    /// Reads the `spec` of an object, which is `Value::Null` if the object could not be parsed.
    pub fn read(identity: Identity, spec: &Value) -> Self {
        let mut flaws = Vec::new();
        let spec = if identity.kind.is_namespaced() {
            let namespace = identity.namespace.as_deref().unwrap_or_default();
            network_policy::read(namespace, spec, &mut flaws)
        } else {
            cluster_policy::read(spec, &mut flaws)
        };
        flaws.dedup();
        let mut flaw = flaws.join("; ");
        flaw.truncate(flaw.floor_char_boundary(MAX_FLAW_BYTES));
        flaw.shrink_to_fit();
        let items = ITEMS_PER_POLICY + spec.subject.items() + count_items(&spec);
        Self { identity, flaw: (!flaw.is_empty()).then_some(flaw), spec, items }
    }
}
