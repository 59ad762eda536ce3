//! What the agent's other tasks tell its event loop.

use std::io;

use ipnet::Ipv4Net;
use podlane_ipam::{Action, Instance, Ipv6Facts, Key, Outcome, PrefixCall, PrefixOutcome};

use crate::{
    datapath::HeavyUsers,
    firewall::Ruleset,
    settings::{Settings, Texts},
};

pub enum Event {
    Ec2Answered(Action, Outcome),
    PrefixAnswered(PrefixCall, PrefixOutcome),
    VethDeleted(Key, io::Result<()>),
    Settings(anyhow::Result<(Box<Settings>, Texts)>),
    Firewall(Ruleset),
    HeavyUsers(HeavyUsers),
    Instance(Box<Instance>),
    EnisChanged,
    VpcRanges(Vec<Ipv4Net>),
    Ipv6Facts(Ipv6Facts),
}
