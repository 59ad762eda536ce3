//! Who may learn which name.
//!
//! A *tenant* has rights in one namespace. It sees only the connections of that namespace's pods. Of another namespace
//! it learns one kind of name: that of a peer whose connection with one of those pods was allowed.

use podlane_messages::{
    policies::PodRules,
    record::{Party, Record},
    workload::Workload,
};
use podlane_policy::{Direction, Tier};

#[derive(Clone, Default)]
pub enum Audience {
    #[default]
    Operator,
    Tenant(String),
}

/// What a tenant may see of one connection.
#[derive(Clone, Copy)]
pub struct Disclosure<'a> {
    audience: &'a Audience,
    pub owns_client: bool,
    owns_server: bool,
    is_allowed: bool,
}

const FOREIGN_POLICY: &str = "a policy of another namespace";

impl Audience {
    /// The namespace that an answer keeps to.
    pub fn narrow(&self, asked: Option<String>) -> Option<String> {
        match self {
            Self::Operator => asked,
            Self::Tenant(namespace) => Some(namespace.clone()),
        }
    }

    /// `name` is `NAMESPACE/NAME`.
    pub fn owns(&self, name: &str) -> bool {
        match self {
            Self::Operator => true,
            Self::Tenant(own) => {
                name.split_once('/').is_some_and(|(namespace, _)| namespace == own)
            }
        }
    }

    /// `pods` names the client and the server, where those are pods. `None` if the connection is none of its business.
    pub fn disclosure(&self, pods: [Option<&str>; 2], is_allowed: bool) -> Option<Disclosure<'_>> {
        let [owns_client, owns_server] = pods.map(|pod| self.owns(pod.unwrap_or_default()));
        (owns_client || owns_server).then_some(Disclosure {
            audience: self,
            owns_client,
            owns_server,
            is_allowed,
        })
    }

    /// The text that names some policies, unless those are for a pod that is not its own. An address may have been
    /// another namespace's a moment ago, so the names themselves count too.
    pub fn policies<'a>(&self, text: &'a str, is_for_own_pod: bool) -> &'a str {
        let are_own = text.split(' ').filter(|word| word.contains('/')).all(|it| self.owns(it));
        if matches!(self, Self::Operator) || (is_for_own_pod && are_own) {
            text
        } else {
            FOREIGN_POLICY
        }
    }

    /// `direction` is that of the rule which has denied the connection, if any has.
    pub fn record(
        &self,
        mut record: Record,
        is_allowed: bool,
        direction: Option<Direction>,
    ) -> Option<Record> {
        let is_pod = |party: &&Party| !party.workload.as_ref().is_some_and(Workload::is_service);
        let pods =
            [&record.source, record.server()].map(|it| Some(it).filter(is_pod)?.name.as_deref());
        let disclosure = self.disclosure(pods, is_allowed)?;
        let servers = [&mut record.destination].into_iter().chain(&mut record.backend);
        for (party, is_client) in servers.map(|it| (it, false)).chain([(&mut record.source, true)])
        {
            if party.name.as_ref().is_some_and(|name| !disclosure.shows(name, is_client)) {
                (party.name, party.workload, party.labels, party.hidden) = (None, None, None, true);
            }
            if !disclosure.owns_client {
                (party.host, party.other_hosts) = (None, Vec::new());
            }
        }
        record.policy = record.policy.map(|text| disclosure.policy(&text, direction));
        record.lookup = record.lookup.filter(|_| disclosure.owns_client);
        Some(record)
    }

    /// A rule of the whole cluster may name other namespaces and their labels.
    pub fn rules(&self, mut pod: PodRules) -> Option<PodRules> {
        if let Self::Tenant(_) = self {
            for rule in pod.rules.iter_mut().chain(&mut pod.audited_rules) {
                if matches!(rule.tier, Tier::Admin | Tier::Baseline) && !rule.is_exemption() {
                    rule.peers = rule
                        .peers
                        .take()
                        .map(|_| vec!["(only administrators see these)".to_owned()]);
                }
            }
            pod.refusals.retain(|refusal| refusal.namespace.is_some());
        }
        self.owns(&pod.pod).then_some(pod)
    }
}

impl Disclosure<'_> {
    /// Whether the name of the client, or else of the server or the Service, is shown.
    pub fn shows(&self, name: &str, is_client: bool) -> bool {
        let is_peer = if is_client { self.owns_server } else { self.owns_client };
        name == "node" || self.audience.owns(name) || (self.is_allowed && is_peer)
    }

    pub fn policy(&self, text: &str, direction: Option<Direction>) -> String {
        let is_for_own_pod = match direction {
            Some(Direction::Egress) => self.owns_client,
            Some(Direction::Ingress) => self.owns_server,
            // The text only says that the rule has gone.
            None => true,
        };
        match (self.audience.policies(text, is_for_own_pod), direction) {
            (FOREIGN_POLICY, Some(direction)) => format!("{FOREIGN_POLICY} ({direction})"),
            (text, _) => text.to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// What the tenant `own` sees of a connection through the Service `third/svc`, as JSON.
    fn seen(client: &str, server: &str, denial: Option<(&str, Direction)>) -> Option<String> {
        let party = |name: &str, kind: &str| {
            let labels = json!({"of": name});
            json!({"address": "10.0.0.1", "port": 1, "name": name, "workload": name, "workload_kind": kind, "labels": labels, "host": "asked.test"})
        };
        let record = json!({
            "time": "", "verdict": "opened", "protocol": "tcp", "policy": denial.map(|it| it.0),
            "source": party(client, "Pod"), "destination": party("third/svc", "Service"), "backend": party(server, "Pod"),
        });
        let record = Audience::Tenant("own".into()).record(
            from_value(record).unwrap(),
            denial.is_none(),
            denial.map(|it| it.1),
        );
        record.map(|record| json!(record).to_string())
    }

    #[test]
    fn a_tenant_learns_only_the_names_of_peers_that_were_allowed() {
        let (ingress, egress) = (Direction::Ingress, Direction::Egress);
        for (client, server, denial, shown, hidden) in [
            ("own/a", "owner/b", None, "owner/b third/svc asked.test", ""),
            ("owner/b", "own/a", None, "owner/b", "third asked.test"),
            (
                "own/a",
                "owner/b",
                Some(("NetworkPolicy owner/p", ingress)),
                "asked.test",
                "owner third",
            ),
            ("own/a", "owner/b", Some(("NetworkPolicy own/p", egress)), "own/p", "owner third"),
            (
                "owner/b",
                "own/a",
                Some(("ClusterNetworkPolicy theirs", egress)),
                "",
                "owner third theirs",
            ),
            ("owner/b", "own/a", Some(("NetworkPolicy earlier/p", ingress)), "", "owner earlier"),
        ] {
            let text = seen(client, server, denial).unwrap();
            assert!(shown.split_whitespace().all(|it| text.contains(it)), "{text}");
            assert!(!hidden.split_whitespace().any(|it| text.contains(it)), "{text}");
        }
        assert_eq!(seen("owner/b", "other/c", None), None);
    }
}
