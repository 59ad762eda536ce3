//! The table that serves SCTP Services on a node without kube-proxy.
//!
//! SCTP always crosses the stack, and only netfilter mends its checksum after a change of port.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::InetHookNumber::{LocalOut, PostRouting, PreRouting};
use podlane_abi::{
    Frontend, IpFamily, protocol,
    wide::{Backend, FrontendKey},
};
use podlane_state::datapath::Target;

use super::{
    expressions::{
        LinkName, Rule, accept, comes_from, destination_in, destination_port_is, dnat, drop, go_to,
        has_had_dnat, is_for_node, is_nodes_own, is_one_client_in, is_one_in, loopback, masquerade,
        protocol_is, reject, rule, source_in, was_for_address, was_for_port,
    },
    kept::KeptTable,
};
use crate::host::nftables::{BaseChain, NewChain};

pub(super) const TABLE: &str = "podlane-sctp";

/// Its methods block.
#[derive(Default)]
pub struct SctpServices {
    targets: BTreeMap<FrontendKey, Target>,
    /// The table and the veths' prefix that it was made for, unless a target has changed since.
    written: Option<(KeptTable, String)>,
}

impl SctpServices {
    pub fn set(&mut self, frontend: FrontendKey, target: Option<&Target>) {
        if self.targets.get(&frontend) != target {
            self.targets.remove(&frontend);
            self.targets.extend(target.map(|target| (frontend, target.clone())));
            self.written = None;
        }
    }

    /// Writes the table if it is out of date. Without any frontend, there is none.
    pub fn write(&mut self, veth_prefix: &str) -> Result<()> {
        if let Some((table, prefix)) = &mut self.written
            && (self.targets.is_empty() || (prefix == veth_prefix && table.is_intact()))
        {
            return Ok(());
        }
        let table = KeptTable::write(TABLE, |family| self.chains(family, veth_prefix))?;
        self.written = Some((table, veth_prefix.to_owned()));
        Ok(())
    }

    fn chains(&self, family: IpFamily, veth_prefix: &str) -> Vec<NewChain> {
        // NodePorts come last, since an external IP may be one of the node's addresses.
        let targets: Vec<_> =
            self.targets.iter().rev().filter(|it| family.has(it.0.address)).collect();
        if targets.is_empty() {
            return Vec::new();
        }
        let (mut chains, mut frontends) =
            (Vec::new(), vec![rule([destination_in(loopback(family)), accept()])]);
        for (number, &(frontend, target)) in targets.iter().enumerate() {
            let name = format!("frontend-{number}");
            let address = if frontend.address.is_unspecified() {
                is_for_node()
            } else {
                destination_in(frontend.address.into())
            };
            frontends.push(rule([address, destination_port_is(frontend.port), go_to(&name)]));
            chains.extend(frontend_chains(&name, target, family, veth_prefix));
        }
        let for_sctp = |chain| vec![rule([protocol_is(protocol::SCTP), go_to(chain)])];
        let base = |name: &str, hook, priority, chain| NewChain {
            name: name.into(),
            base: Some(BaseChain { kind: "nat", hook, priority }),
            rules: for_sctp(chain),
        };
        chains.extend([
            base("prerouting", PreRouting, libc::NF_IP_PRI_NAT_DST + 1, "frontends"),
            base("output", LocalOut, libc::NF_IP_PRI_NAT_DST + 1, "frontends"),
            base("postrouting", PostRouting, libc::NF_IP_PRI_NAT_SRC + 1, "sources"),
            NewChain::regular("frontends", frontends),
            NewChain::regular("sources", sources(&targets)),
        ]);
        chains
    }
}

/// The first has `name`, and checks the client.
fn frontend_chains(
    name: &str,
    target: &Target,
    family: IpFamily,
    veth_prefix: &str,
) -> [NewChain; 3] {
    let (admitted, inside) = (format!("{name}-admitted"), format!("{name}-inside"));
    let sources = target.sources.iter().filter(|range| family.has(range.addr()));
    let mut checks: Vec<_> =
        sources.map(|&range| rule([source_in(range), go_to(&admitted)])).collect();
    checks.push(if checks.is_empty() { go_to(&admitted) } else { drop() });
    let is_sticky = target.affinity_seconds != 0;
    let choices = if target.flags & Frontend::NO_ENDPOINTS == 0 {
        let insiders = [comes_from(LinkName::Prefix(veth_prefix)), is_nodes_own()];
        let insiders = insiders.map(|client| rule([client, go_to(&inside)]));
        insiders.into_iter().chain(pick(&target.outside, family, is_sticky)).collect()
    } else {
        vec![reject(family)]
    };
    [
        NewChain::regular(name, checks),
        NewChain::regular(&admitted, choices),
        NewChain::regular(&inside, pick(&target.inside, family, is_sticky).collect()),
    ]
}

/// Each rule takes an even share of what the earlier ones have left. A sticky client gets its backend by
/// its address.
fn pick(backends: &[Backend], family: IpFamily, is_sticky: bool) -> impl Iterator<Item = Rule> {
    let choose =
        move |left| if is_sticky { is_one_client_in(family, left) } else { is_one_in(left) };
    let left = (1..=u32::try_from(backends.len()).unwrap_or(u32::MAX)).rev();
    let choices = backends.iter().zip(left);
    choices
        .map(move |(backend, left)| rule([choose(left), dnat(backend.address, backend.port)]))
        .chain([drop()])
}

/// Hides the clients whose replies would not return through the node.
fn sources(targets: &[(&FrontendKey, &Target)]) -> Vec<Rule> {
    let backends = targets.iter().flat_map(|(_, target)| &target.inside);
    let backends: BTreeSet<_> = backends.map(|backend| IpNet::from(backend.address)).collect();
    let hairpins =
        backends.into_iter().map(|pod| rule([source_in(pod), destination_in(pod), masquerade()]));
    let external = targets.iter().filter(|(_, target)| target.flags & Frontend::EXTERNAL != 0);
    let external = external.map(|(frontend, target)| {
        let address = Some(frontend.address).filter(|address| !address.is_unspecified());
        let keeps_client = target.flags & Frontend::KEEP_CLIENT != 0;
        rule([
            has_had_dnat(),
            address.map_or(Vec::new(), was_for_address),
            was_for_port(frontend.port),
            if keeps_client { is_nodes_own() } else { Vec::new() },
            masquerade(),
        ])
    });
    hairpins.chain(external).collect()
}
