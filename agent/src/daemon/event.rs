//! What the agent's other tasks tell its event loop.

use std::{collections::BTreeMap, io};

use ipnet::Ipv4Net;
use podlane_ipam::{EniId, ImdsListing, Instance, Ipv6Facts, Key, SecurityGroupId, Topology};

use crate::{
    datapath::HeavyUsers,
    firewall::Ruleset,
    settings::{Settings, Texts},
    state::{Ec2Answer, Trunk},
};

pub enum Event {
    Ec2Answered(Ec2Answer),
    VethDeleted(Key, io::Result<()>),
    Settings(anyhow::Result<(Box<Settings>, Texts)>),
    Firewall(Ruleset),
    HeavyUsers(HeavyUsers),
    Instance(Box<Instance>),
    EnisChanged,
    ListedInImds(ImdsListing),
    Trunk(Option<Trunk>),
    BranchGroups(BTreeMap<EniId, Vec<SecurityGroupId>>),
    VpcRanges(Vec<Ipv4Net>),
    Ipv6Facts(Ipv6Facts),
    Topology(Box<Topology>),
}
