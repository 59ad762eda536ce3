//! The agent's socket protocol.
//!
//! A connection carries one request and one response, each a line of JSON. The descriptor of the
//! pod's network namespace comes with the request's first byte. Both ends ignore fields that they
//! do not know, so fields may be added without a new [`VERSION`].

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::error::Error;

pub const SOCKET: &str = "/var/run/podlane/agent.sock";
pub const VERSION: u32 = 1;
/// The most that the plugin reads from its input, and the agent from a connection.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<T> {
    pub version: u32,
    #[serde(flatten)]
    pub body: T,
}

impl<T: Serialize> Envelope<T> {
    /// The line that carries `body`.
    pub fn line(body: T) -> serde_json::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(&Self { version: VERSION, body })?;
        line.push(b'\n');
        Ok(line)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Answered by [`Wired`].
    Add(Add),
    Del {
        attachment: Attachment,
    },
    /// Answered by [`Wired`].
    Check {
        attachment: Attachment,
    },
    Gc {
        keep: Vec<Attachment>,
    },
    Status,
    /// The agent's state, for the operator's commands.
    Report,
    /// Answered once each watch of the API server has shown that it works, or is known to be behind.
    ProbeWatches,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response<T> {
    Ok(T),
    Error(Error),
}

/// One interface of one container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    #[serde(alias = "containerID")]
    pub container_id: String,
    pub ifname: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Add {
    pub attachment: Attachment,
    /// Absent if the runtime is not Kubernetes.
    pub pod: Option<PodName>,
    /// It tells the pod from an earlier one of the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_uid: Option<String>,
    pub host_ports: Vec<HostPort>,
    /// Whether the pod has a bandwidth limit.
    pub shaped: bool,
    #[serde(default)]
    pub bandwidth: Bandwidth,
    /// For how long the plugin will wait for the response.
    pub patience_ms: u64,
}

/// A pod's limits, in bits a second. Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bandwidth {
    pub ingress: u64,
    pub egress: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
    Sctp,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostPort {
    /// Absent for every address of the node.
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub pod_port: u16,
    pub protocol: Transport,
}

impl HostPort {
    /// Whether some packet would be for both.
    pub fn overlaps(&self, other: &Self) -> bool {
        (self.host_port, self.protocol) == (other.host_port, other.protocol)
            && self.host_ip.zip(other.host_ip).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host_ip {
            Some(IpAddr::V4(address)) => write!(formatter, "{address}:")?,
            Some(IpAddr::V6(address)) => write!(formatter, "[{address}]:")?,
            None => {}
        }
        write!(formatter, "{}/{}", self.host_port, self.protocol.name())
    }
}

/// A pod's network as the agent has set it up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wired {
    pub address: IpNet,
    pub gateway: IpAddr,
    /// A dual-stack pod's IPv6 address, and its gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub second: Option<(IpNet, IpAddr)>,
    pub mtu: u32,
    pub mac: String,
    pub host_link: String,
    pub host_mac: String,
    /// After an ADD, the pod's default route is another interface's. After a CHECK, this interface
    /// has none in any table.
    #[serde(default)]
    pub lacks_default_route: bool,
    /// The pod's interfaces on further network cards, each with its name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further: Vec<(String, Self)>,
}

impl Wired {
    /// Each address, with its gateway.
    pub fn addresses(&self) -> impl Iterator<Item = (IpNet, IpAddr)> {
        [(self.address, self.gateway)].into_iter().chain(self.second)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_requests_stay_readable_whatever_is_added_to_them() {
        let line = r#"{"version":1,"command":"add","attachment":{"container_id":"c","ifname":"eth0"},
            "pod":{"namespace":"n","name":"p"},"shaped":false,"patience_ms":5,"later":[1],
            "host_ports":[{"host_ip":null,"host_port":80,"pod_port":8080,"protocol":"udp"}]}"#;
        let Envelope { version: 1, body: Request::Add(add) } = serde_json::from_str(line).unwrap()
        else {
            panic!("not an ADD of version 1");
        };
        assert_eq!(add.pod.unwrap().to_string(), "n/p");
        assert_eq!(add.host_ports[0].to_string(), "80/udp");
    }

    #[test]
    fn version_1_responses_keep_their_form() {
        assert_eq!(Envelope::line(Response::Ok(())).unwrap(), b"{\"version\":1,\"ok\":null}\n");
        let refusal = Response::<()>::Error(crate::error::Code::NO_ADDRESS.because("full"));
        assert_eq!(
            Envelope::line(refusal).unwrap(),
            b"{\"version\":1,\"error\":{\"code\":100,\"msg\":\"full\"}}\n"
        );
    }

    #[test]
    fn a_host_port_on_every_address_overlaps_one_on_a_single_address() {
        let on = |address: Option<&str>| HostPort {
            host_ip: address.map(|address| address.parse().unwrap()),
            host_port: 80,
            pod_port: 80,
            protocol: Transport::Tcp,
        };
        assert!(on(None).overlaps(&on(Some("10.0.0.1"))));
        assert!(!on(Some("10.0.0.2")).overlaps(&on(Some("10.0.0.1"))));
        assert!(!on(None).overlaps(&HostPort { protocol: Transport::Udp, ..on(None) }));
    }
}
