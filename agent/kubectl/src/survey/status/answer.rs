//! The part of `podlane status --output json` that the cluster's status uses. A field that the
//! oldest released agent lacks has a default.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Answer {
    pub version: String,
    pub state: String,
    pub reason: Option<String>,
    pub warnings: Vec<Warning>,
    /// These three are absent until the agent has taken charge of its node.
    pub instance: Option<Instance>,
    pub profile: Option<Profile>,
    pub pool: Option<Pool>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Warning {
    pub reason: String,
    pub message: String,
}

#[derive(Deserialize)]
pub struct Instance {
    pub zone: String,
}

#[derive(Deserialize)]
pub struct Profile {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Pool {
    pub used: u32,
    pub cooling: u32,
    pub free: u32,
    pub room: Room,
    /// The free addresses of each subnet that the pool draws on.
    pub subnets: BTreeMap<String, u32>,
    pub subnets_age_seconds: Option<u64>,
    pub enis: Vec<Eni>,
}

#[derive(Deserialize)]
pub struct Room {
    pub pods: u32,
    pub used: u32,
    pub limit: Limit,
}

#[derive(Deserialize)]
pub struct Limit {
    pub limit: String,
}

#[derive(Deserialize)]
pub struct Eni {
    pub subnet_id: String,
    pub subnet: Ipv4Net,
}
