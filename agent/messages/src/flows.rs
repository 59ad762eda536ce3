//! A connection in a node's tables, as both `flows` commands list it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use podlane_ipam::SecurityGroupId;
use serde::{Deserialize, Serialize};

use crate::{
    output::{duration, joined},
    record::LookupFinding,
};

/// One end of a connection.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub address: IpAddr,
    pub port: u16,
    pub name: Option<String>,
    /// The name by which the client has looked the address up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Those of its branch ENI, if it is a pod of this node that has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_groups: Vec<SecurityGroupId>,
}

impl fmt::Display for End {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", SocketAddr::new(self.address, self.port))?;
        let Some(name) = self.name.as_ref().or(self.host.as_ref()) else { return Ok(()) };
        write!(formatter, " ({name}")?;
        self.security_groups.iter().try_for_each(|group| write!(formatter, ", {group}"))?;
        write!(formatter, ")")
    }
}

#[derive(Serialize, Deserialize)]
pub struct FlowRow {
    pub protocol: String,
    pub source: End,
    pub destination: End,
    pub translated_source: Option<End>,
    pub translated_destination: Option<End>,
    pub state: String,
    pub path: String,
    pub from: String,
    pub to: String,
    pub expires_in_seconds: u32,
    /// The policy that denies it, or in an audit would.
    pub policy: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lookup: Option<LookupFinding>,
}

impl FlowRow {
    pub const HEADER: [&str; 7] =
        ["PROTO", "SOURCE", "DESTINATION", "NAT", "STATE", "PATH", "EXPIRES"];

    pub fn cells(&self) -> [String; 7] {
        let source = self.translated_source.iter().map(|end| format!("from {end}"));
        let destination = self.translated_destination.iter().map(|end| format!("to {end}"));
        let path = match (&self.policy, &self.lookup) {
            (Some(policy), Some(finding)) => format!("{policy}: {finding}"),
            (Some(policy), None) => policy.clone(),
            (None, _) => format!("{} ({} to {})", self.path, self.from, self.to),
        };
        [
            self.protocol.clone(),
            self.source.to_string(),
            self.destination.to_string(),
            joined(source.chain(destination)),
            self.state.clone(),
            path,
            duration(self.expires_in_seconds.into()),
        ]
    }
}
