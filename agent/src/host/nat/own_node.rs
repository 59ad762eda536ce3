//! The table that applies network policy to the connections that kube-proxy leads from a pod to its own node.
//!
//! They end inside the stack, so no program sees their real destination.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use netlink_packet_netfilter::nftables::InetHookNumber::LocalIn;
use podlane_abi::IpFamily;
use podlane_policy::DeniedPorts;

use super::{
    expressions::{
        accept, destination_port_in, drop, go_to, has_had_dnat, is_reply, protocol_is, rule,
        source_in,
    },
    kept::KeptTable,
};
use crate::host::nftables::{BaseChain, NewChain};

pub(super) const TABLE: &str = "podlane-policy";
const PODS: &str = "pods";

type Denials = BTreeMap<IpAddr, DeniedPorts>;

#[derive(Default)]
pub struct OwnNodeGuard {
    written: Option<(Denials, KeptTable)>,
}

impl OwnNodeGuard {
    /// Writes the table if it is out of date, which blocks. While nothing is denied, there is none.
    pub fn set(&mut self, denials: Denials) -> Result<()> {
        if let Some((written, table)) = &mut self.written
            && *written == denials
            && (denials.is_empty() || table.is_intact())
        {
            return Ok(());
        }
        self.written = None;
        let table = KeptTable::write(TABLE, |family| chains(&denials, family))?;
        self.written = Some((denials, table));
        Ok(())
    }
}

/// Pods that are denied the same ports share a chain.
fn chains(denials: &Denials, family: IpFamily) -> Vec<NewChain> {
    let (mut lists, mut pods) = (Vec::new(), Vec::new());
    let name = |place| format!("denied-{place}");
    for (&pod, ports) in denials.iter().filter(|(pod, _)| family.has(**pod)) {
        let place = lists.iter().position(|&known| known == ports).unwrap_or(lists.len());
        lists.extend((place == lists.len()).then_some(ports));
        pods.push(rule([source_in(pod.into()), go_to(&name(place))]));
    }
    if pods.is_empty() {
        return Vec::new();
    }
    let input = NewChain {
        name: "input".into(),
        base: Some(BaseChain { kind: "filter", hook: LocalIn, priority: libc::NF_IP_PRI_FILTER }),
        rules: vec![rule([is_reply(), accept()]), rule([has_had_dnat(), go_to(PODS)])],
    };
    let of_lists = lists.into_iter().enumerate().map(|(place, list)| {
        let deny = |(protocol, ports): &(_, _)| {
            rule([protocol_is(*protocol), destination_port_in(ports), drop()])
        };
        NewChain::regular(&name(place), list.iter().map(deny).collect())
    });
    [input, NewChain::regular(PODS, pods)].into_iter().chain(of_lists).collect()
}
