//! The name and the alias of a pod's veth.

use std::net::Ipv4Addr;

use podlane_cni::protocol::PodName;
use podlane_ipam::Key;

use crate::digest::sha1_hex;

/// aws-node's name for the pod's veth, which other tools derive too. While the pod's previous
/// sandbox still has that name, the new one's is derived from its container.
pub fn link_name(
    prefix: &str,
    key: &Key,
    pod: Option<&PodName>,
    is_taken: impl Fn(&str) -> bool,
) -> String {
    let derive = |text: String| format!("{prefix}{}", &sha1_hex(text.as_bytes())[..11]);
    let usual = pod.map(|pod| derive(format!("{}.{}", pod.namespace, pod.name)));
    usual.filter(|name| !is_taken(name)).unwrap_or_else(|| derive(key.to_string()))
}

/// What the alias of a pod's veth says. It is set last, so it also says that the ADD was complete,
/// and it is enough to rebuild a lost ledger.
#[derive(Debug, PartialEq, Eq)]
pub struct Label {
    pub key: Key,
    pub address: Ipv4Addr,
    pub name: Option<PodName>,
}

impl Label {
    const MAX_BYTES: usize = 255;

    pub fn alias(&self) -> String {
        let Key { container_id, interface } = &self.key;
        let short = format!("podlane {container_id} {interface} {}", self.address);
        let long = self.name.as_ref().map(|name| format!("{short} {name}"));
        long.filter(|long| long.len() <= Self::MAX_BYTES).unwrap_or(short)
    }

    pub fn parse(alias: &str) -> Option<Self> {
        let mut words = alias.strip_prefix("podlane ")?.splitn(4, ' ');
        let key = Key::new(words.next()?, words.next()?);
        let address = words.next()?.parse().ok()?;
        let name = words.next().and_then(|name| name.split_once('/'));
        let name = name
            .map(|(namespace, name)| PodName { namespace: namespace.into(), name: name.into() });
        Some(Self { key, address, name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> PodName {
        PodName { namespace: "default".into(), name: name.into() }
    }

    #[test]
    fn a_veth_has_aws_nodes_name_unless_an_older_sandbox_holds_it() {
        let (key, pod) = (Key::new("c1", "eth0"), named("sample-pod"));
        let usual = link_name("eni", &key, Some(&pod), |_| false);
        assert_eq!(usual, "enicc21c2d7785");
        assert_ne!(link_name("eni", &key, Some(&pod), |name| name == usual), usual);
    }

    #[test]
    fn a_label_keeps_its_stored_form_and_drops_a_name_that_does_not_fit() {
        let label =
            |name| Label { key: Key::new("c1", "eth0"), address: [10, 0, 0, 7].into(), name };
        assert_eq!(label(Some(named("web"))).alias(), "podlane c1 eth0 10.0.0.7 default/web");
        assert_eq!(
            Label::parse("podlane c1 eth0 10.0.0.7 default/web"),
            Some(label(Some(named("web"))))
        );
        assert_eq!(Label::parse(&label(Some(named(&"x".repeat(253)))).alias()), Some(label(None)));
    }
}
