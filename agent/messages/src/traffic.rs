//! The bytes that a node has counted, as both `traffic` commands list them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::workload::Workload;

/// Where the other end of a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Peer {
    Node,
    Zone,
    OtherZone,
    /// In the VPC, in a zone that is not known.
    Vpc,
    NatGateway,
    S3,
    Dynamodb,
    Peered,
    Internet,
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeTraffic {
    pub traffic: Vec<TrafficRow>,
    /// For how long the node has counted.
    pub seconds: u32,
    /// Why some bytes are missing, or are in a wider class than they could be.
    pub limitations: Vec<String>,
    /// Whether Nitro encrypts the node's traffic with other such nodes, if that is known.
    #[serde(default)]
    pub encrypts: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrafficRow {
    pub namespace: String,
    #[serde(flatten)]
    pub workload: Workload,
    pub peer: Peer,
    #[serde(flatten)]
    pub volume: Volume,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Volume {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// How many of both were for S3, and have crossed a NAT gateway.
    #[serde(skip_serializing_if = "is_zero")]
    pub s3_bytes: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub dynamodb_bytes: u64,
    /// How many of both have crossed a NAT gateway in another zone.
    #[serde(skip_serializing_if = "is_zero")]
    pub other_zone_bytes: u64,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn is_zero(bytes: &u64) -> bool {
    *bytes == 0
}

impl Volume {
    pub fn total(&self) -> u64 {
        self.sent_bytes + self.received_bytes
    }
}

impl std::ops::AddAssign for Volume {
    fn add_assign(&mut self, other: Self) {
        self.sent_bytes += other.sent_bytes;
        self.received_bytes += other.received_bytes;
        self.s3_bytes += other.s3_bytes;
        self.dynamodb_bytes += other.dynamodb_bytes;
        self.other_zone_bytes += other.other_zone_bytes;
    }
}

impl TrafficRow {
    pub const HEADER: [&str; 5] = ["NAMESPACE", "WORKLOAD", "PEER", "SENT", "RECEIVED"];

    pub fn cells(&self) -> [String; 5] {
        let Volume { sent_bytes, received_bytes, .. } = self.volume;
        let (namespace, workload) = (self.namespace.clone(), self.workload.to_string());
        [namespace, workload, self.peer.to_string(), size(sent_bytes), size(received_bytes)]
    }
}

/// A number of bytes, for people.
#[expect(clippy::cast_precision_loss, reason = "one decimal is shown")]
pub fn size(bytes: u64) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0);
    match ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / 1024_u64.pow(power) as f64),
    }
}
