//! A simulated VPC in network namespaces: EC2, IMDS, hot-plug and the network between instances.
//!
//! The lab simulates only AWS. It shares no logic with podlane, so that they cannot share a
//! mistake. A [`Server`] holds the cloud and the namespaces, which end with it. A [`Lab`] is a
//! handle on a running server, in this process or another, and does what a user or a container
//! runtime would.

mod agent;
pub mod bpf;
mod cgroup;
mod cloud;
mod cluster;
mod command;
mod control;
mod dns;
mod ec2;
mod echo;
mod fabric;
mod family;
mod fault;
mod http;
pub mod identity;
pub mod image;
mod imds;
mod lab;
mod limits;
mod machine;
mod netns;
mod pod;
mod proxy;
mod server;
mod service;
mod spec;
mod status;
pub mod tools;
mod traffic;
mod wait;
mod world;

use std::net::IpAddr;

pub use agent::Agent;
pub use cloud::{Allow, InstanceType, security_group_id, subnet_id};
pub use cluster::{
    Api, ApiFault, Cluster, Containerd, FaultProxy, NODE_LOCAL_DNS, UNPARSABLE, has_condition,
    merge,
};
pub use command::Run;
pub use dns::{Resolver, ZONE_NAME, dns_exchange, host_records};
pub use echo::{Connection, Echo, Protocol, Reply};
pub use fabric::ROUTER_LIFETIME;
pub use family::{Families, Family, VPC_IPV6, ipv4};
pub use fault::{Calls, Fault};
pub use lab::Lab;
pub use limits::raise_file_limit;
pub use netns::Netns;
pub use pod::{CniError, Pod, PodSpec, addresses_in};
pub use server::Server;
pub use service::Service;
pub use spec::{
    ClusterSpec, Dns, EniSpec, Iam, KubeProxy, NodeSpec, Spec, SubnetRoutes, SubnetSpec, Tags,
};
pub use status::{Call, EniStatus, HostStatus, NodeStatus, Status, SubnetStatus};
pub use traffic::{Stream, forwarded, http_get, ping, snmp, transfer};
pub use wait::{in_parallel, wait_for};

/// The host `internet`, behind a hop that silently drops packets of more than 1500 bytes.
pub const INTERNET: IpAddr = ipv4(203, 0, 113, 10);
/// Another address of that host, for IPv6 alone, to which the hop answers "packet too big".
pub const INTERNET_WITH_ERRORS: IpAddr = Family::V6.twin(ipv4(203, 0, 113, 11));
/// Further addresses of that host, which lie in the prefix lists of S3 and of DynamoDB.
pub const S3: IpAddr = ipv4(203, 0, 113, 225);
pub const DYNAMODB: IpAddr = ipv4(203, 0, 113, 241);
/// The host `peer`, which is outside the VPC's ranges and reaches every address in it.
pub const PEER: IpAddr = ipv4(10, 100, 0, 10);
/// Where EC2 listens, on port 80.
pub const EC2: IpAddr = ipv4(192, 0, 2, 1);
/// Where IMDS listens, on port 80.
pub const IMDS: IpAddr = ipv4(192, 0, 2, 254);
/// Where the API server listens, on port 443.
pub const API_SERVER: IpAddr = ipv4(192, 0, 2, 2);
/// An image that every node of a cluster has.
pub const BUSYBOX: &str = "localhost/busybox:lab";
pub const REGION: &str = "us-west-2";
/// The zone of a subnet that names none.
pub const ZONE: &str = "us-west-2a";
/// The cluster name in the instances' tags and in the scoped IAM policy.
pub const CLUSTER_NAME: &str = "lab";
/// An access key that EC2 accepts with any secret, besides those that IMDS hands out.
pub const ACCESS_KEY: &str = "LABSTATICACCESSKEY";
