//! Says between which nodes Nitro encrypts. It does so only if both instance types support it.

use std::collections::BTreeMap;

use podlane_messages::output::plain;
use serde::Serialize;

use super::session::some_of;

/// For each node, whether its instance type encrypts, if EC2 has told it.
#[derive(Default, Serialize)]
pub struct Encryption(pub BTreeMap<String, Option<bool>>);

impl Encryption {
    /// A sentence for each kind of node.
    pub fn describe(&self) -> String {
        let nodes_with = |wanted| {
            let nodes: Vec<_> =
                self.0.iter().filter(|it| *it.1 == wanted).map(|it| it.0.clone()).collect();
            (!nodes.is_empty()).then(|| some_of(&nodes))
        };
        let sentences = [
            nodes_with(Some(true))
                .map(|nodes| format!("Nitro encrypts the traffic among {nodes}.")),
            nodes_with(Some(false))
                .map(|nodes| format!("Nitro encrypts no traffic to or from {nodes}.")),
            nodes_with(None)
                .map(|nodes| format!("It is not known whether Nitro encrypts on {nodes}.")),
        ];
        plain(&sentences.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }

    /// The same for a packet from one node to another.
    pub fn describe_hop(&self, ends: [&str; 2]) -> String {
        let first_with =
            |wanted| ends.into_iter().find(|&end| self.0.get(end).copied().flatten() == wanted);
        match (first_with(Some(false)), first_with(None)) {
            (Some(node), _) => {
                format!("Nitro does not encrypt it, because {node}'s instance type cannot")
            }
            (None, Some(node)) => format!("It is not known whether Nitro encrypts on {node}"),
            (None, None) => "Nitro encrypts it".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hop_is_encrypted_only_if_both_ends_are_known_to_encrypt() {
        let nodes = [("a", Some(true)), ("b", Some(true)), ("c", Some(false)), ("d", None)];
        let all = Encryption(nodes.map(|(name, it)| (name.to_owned(), it)).into());
        let is_encrypted = |other| all.describe_hop(["a", other]) == "Nitro encrypts it";
        assert_eq!(["b", "c", "d", "silent"].map(is_encrypted), [true, false, false, false]);
    }
}
