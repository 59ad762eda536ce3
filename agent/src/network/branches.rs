//! Tells the programs of the branch ENIs, and finds the router of each that is not in the trunk's subnet.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::{IpNet, Ipv4Net};
use podlane_abi::TRUNK_ENI;
use podlane_ipam::router;
use tokio::task::block_in_place;

use super::Network;
use crate::{host::arp, pod::Branch, state::Wanted};

#[derive(Default)]
pub(super) struct BranchRouters {
    /// The trunk's link and address, as of the last pass.
    trunk: Option<(u32, IpAddr)>,
    by_subnet: BTreeMap<Ipv4Net, [u8; 6]>,
}

impl BranchRouters {
    /// `None` for the trunk's own router, which the kernel finds.
    fn find(&mut self, branch: &Branch) -> Result<Option<[u8; 6]>> {
        let Some((own, (link, trunk))) = branch.in_subnet.zip(self.trunk) else { return Ok(None) };
        let subnet = own.trunc();
        if !IpNet::V4(subnet).contains(&trunk) && !self.by_subnet.contains_key(&subnet) {
            let ask =
                || arp::resolve((link, branch.vlan), (branch.mac.0, own.addr()), router(subnet));
            let mac = block_in_place(ask).context("cannot find the router of a branch's subnet")?;
            self.by_subnet.insert(subnet, mac);
        }
        Ok(self.by_subnet.get(&subnet).copied())
    }
}

impl Network {
    pub(super) fn add_branch(&mut self, branch: &Branch, veth: u32) -> Result<()> {
        self.maps.add_branch(branch, veth)?;
        self.maps.set_branch_router(branch.vlan, self.branch_routers.find(branch)?)
    }

    pub(super) fn set_branches(&mut self, wanted: &Wanted<'_>) -> Result<()> {
        branches(wanted).try_for_each(|(branch, veth)| self.maps.add_branch(branch, veth))?;
        self.maps.retain_branches(|veth| wanted.pod_links.iter().any(|(_, it)| it.index == veth));
        Ok(())
    }

    /// A branch whose subnet is not known, because the ledger was lost, keeps the router that it has.
    pub(super) fn set_branch_routers(&mut self, wanted: &Wanted<'_>) -> Result<()> {
        let trunk = wanted.uplinks.iter().find(|uplink| uplink.index == TRUNK_ENI);
        self.branch_routers.trunk = trunk.map(|trunk| (trunk.link.index, trunk.address));
        let can_ask = trunk.is_some_and(|trunk| trunk.link.has_carrier);
        for (branch, _) in branches(wanted).filter(|(it, _)| can_ask && it.in_subnet.is_some()) {
            self.maps.set_branch_router(branch.vlan, self.branch_routers.find(branch)?)?;
        }
        Ok(())
    }
}

/// Each branch, with its pod's veth.
fn branches<'a>(wanted: &'a Wanted<'_>) -> impl Iterator<Item = (&'a Branch, u32)> {
    let first = wanted.pod_links.iter().filter(|(pod, link)| link.name == pod.interface.veth.link);
    first.filter_map(|(pod, link)| Some((pod.interface.carrier.branch()?, link.index)))
}
