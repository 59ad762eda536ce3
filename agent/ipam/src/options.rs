//! What an ENI can be given besides addresses, and what an instance type supports of that.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An ENI's security-group connection-tracking timeouts, in seconds, where they are set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrackingTimeouts {
    pub tcp_established: Option<i32>,
    pub udp_stream: Option<i32>,
    pub udp: Option<i32>,
}

/// ENA Express raises one flow's limit within a zone from 5 to 25 Gbit/s, if both ends have it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(inline)]
pub enum EnaExpress {
    #[default]
    Disabled,
    Tcp,
    TcpAndUdp,
}

/// For how many seconds the security groups remember an idle connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ConnectionTracking {
    /// From 60 to 432000.
    pub tcp_seconds: Option<i32>,
    /// From 60 to 180, for UDP that has gone both ways more than once.
    pub udp_stream_seconds: Option<i32>,
    /// From 30 to 60.
    pub udp_seconds: Option<i32>,
}

impl ConnectionTracking {
    pub fn mistake(&self) -> Option<String> {
        let limits = [
            ("tcpSeconds", self.tcp_seconds, 60..=432_000),
            ("udpStreamSeconds", self.udp_stream_seconds, 60..=180),
            ("udpSeconds", self.udp_seconds, 30..=60),
        ];
        let (key, _, range) = limits
            .into_iter()
            .find(|(_, value, range)| value.is_some_and(|it| !range.contains(&it)))?;
        Some(format!("connectionTracking.{key} must be from {} to {}", range.start(), range.end()))
    }

    pub(crate) fn over(self, lower: TrackingTimeouts) -> TrackingTimeouts {
        TrackingTimeouts {
            tcp_established: self.tcp_seconds.or(lower.tcp_established),
            udp_stream: self.udp_stream_seconds.or(lower.udp_stream),
            udp: self.udp_seconds.or(lower.udp),
        }
    }
}

/// What a profile asks for. What it leaves out follows the primary ENI, or for the queues EC2's default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct EniOptions {
    pub express: Option<EnaExpress>,
    pub queues: Option<NonZeroU32>,
    pub tracking: ConnectionTracking,
}

/// The options of one attachment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AttachOptions {
    pub express: EnaExpress,
    pub queues: Option<u32>,
}

/// An option that an attached ENI can be given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EniOption {
    Express(EnaExpress),
    Tracking(TrackingTimeouts),
}

/// What `DescribeInstanceTypes` says of a type.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Features {
    pub ena_express: bool,
    /// The most queues of one ENI, if their number can be chosen.
    pub most_queues: Option<u32>,
    /// Nitro encrypts what it exchanges with another instance that has this too.
    pub encrypts: bool,
    /// For how many seconds an ENI with no option of its own remembers an idle TCP connection.
    pub tcp_timeout: Option<i32>,
}
