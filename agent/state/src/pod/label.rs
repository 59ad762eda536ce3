//! The name and the alias of a pod's veth.

use std::net::IpAddr;

use podlane_cni_types::protocol::PodName;
use podlane_ipam::Key;

use super::{Addresses, Carrier, Interface};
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
    pub addresses: Addresses,
    pub name: Option<PodName>,
    pub carrier: Carrier,
}

impl Label {
    const MAX_BYTES: usize = 255;

    pub fn of(name: Option<PodName>, interface: &Interface) -> Self {
        let Interface { key, addresses, carrier, .. } = interface.clone();
        Self { key, addresses, name, carrier }
    }

    /// A second address comes last, where a release that knows of none does not stumble over it.
    pub fn alias(&self) -> String {
        let (Key { container_id, interface }, Addresses { first, second }) =
            (&self.key, self.addresses);
        let start = format!("{} {container_id} {interface} {first}", self.carrier);
        let end = second.map(|address| format!(" {address}")).unwrap_or_default();
        let name = self.name.as_ref().map(ToString::to_string);
        let name = name.filter(|name| split_address(name).1.is_none());
        let long = name.map(|name| format!("{start} {name}{end}"));
        long.filter(|long| long.len() <= Self::MAX_BYTES).unwrap_or(start + &end)
    }

    pub fn parse(alias: &str) -> Option<Self> {
        let mut words = alias.splitn(5, ' ');
        let carrier = Carrier::parse(words.next()?)?;
        let key = Key::new(words.next()?, words.next()?);
        let first = words.next()?.parse().ok()?;
        let (name, second) = split_address(words.next().unwrap_or_default());
        let name = name
            .split_once('/')
            .map(|(namespace, name)| PodName { namespace: namespace.into(), name: name.into() });
        Some(Self { key, addresses: Addresses { first, second }, name, carrier })
    }
}

/// Takes the last word off a text, if that is an address.
fn split_address(text: &str) -> (&str, Option<IpAddr>) {
    let (rest, last) = text.rsplit_once(' ').unwrap_or(("", text));
    last.parse().map_or((text, None), |address| (rest, Some(address)))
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
        let label = |name| Label {
            key: Key::new("c1", "eth0"),
            addresses: [10, 0, 0, 7].into(),
            name,
            carrier: Carrier::Shared,
        };
        assert_eq!(label(Some(named("web"))).alias(), "podlane c1 eth0 10.0.0.7 default/web");
        assert_eq!(
            Label::parse("podlane c1 eth0 10.0.0.7 default/web"),
            Some(label(Some(named("web"))))
        );
        assert_eq!(Label::parse(&label(Some(named(&"x".repeat(253)))).alias()), Some(label(None)));
    }

    #[test]
    fn a_second_address_is_kept_with_or_without_a_name_and_no_name_passes_for_one() {
        let first = [10, 0, 0, 7].into();
        let label = |name, second| Label {
            key: Key::new("c1", "eth0"),
            addresses: Addresses { first, second },
            name,
            carrier: Carrier::Shared,
        };
        for name in [Some(named("web")), None] {
            let both = label(name, "2001:db8::7".parse().ok());
            assert_eq!(Label::parse(&both.alias()), Some(both));
        }
        assert_eq!(
            Label::parse(&label(Some(named("web ::1")), None).alias()),
            Some(label(None, None))
        );
    }

    #[test]
    fn a_branch_or_a_card_is_kept_in_a_form_that_an_earlier_release_does_not_take_for_a_pod() {
        for alias in [
            "podlane,strict,eni-0a1b,02:00:00:00:00:09,7 c1 eth0 10.0.0.7 default/db",
            "podlane,card,2 c1 mNicIf2 10.0.0.7",
        ] {
            assert_eq!(Label::parse(alias).unwrap().alias(), alias);
            assert!(!alias.starts_with("podlane "));
        }
    }
}
