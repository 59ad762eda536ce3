//! What the agent's other tasks tell its event loop.

use std::{collections::BTreeMap, io};

use ipnet::Ipv4Net;
use podlane_ipam::{
    Action, EniId, Instance, Ipv6Facts, Key, Outcome, PrefixCall, PrefixOutcome, SecurityGroupId,
};

use crate::{
    datapath::HeavyUsers,
    firewall::Ruleset,
    settings::{Settings, Texts},
    state::Trunk,
};

pub enum Event {
    /// For the default network card, or for the one that is given.
    Ec2Answered(Option<u32>, Action, Outcome),
    PrefixAnswered(PrefixCall, PrefixOutcome),
    VethDeleted(Key, io::Result<()>),
    Settings(anyhow::Result<(Box<Settings>, Texts)>),
    Firewall(Ruleset),
    HeavyUsers(HeavyUsers),
    Instance(Box<Instance>),
    EnisChanged,
    Trunk(Option<Trunk>),
    BranchGroups(BTreeMap<EniId, Vec<SecurityGroupId>>),
    VpcRanges(Vec<Ipv4Net>),
    Ipv6Facts(Ipv6Facts),
}
