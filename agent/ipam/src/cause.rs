//! Why a pod has no address, in words that tell a person what to do.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Api, EniId, Failure, NetworkName, SubnetId};

/// What bounds the number of pods on a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "limit", rename_all = "snake_case")]
pub enum Limit {
    #[error(
        "ENI limit: this {instance_type} has room for {addresses} pod addresses on its {enis} \
         ENIs; use prefix delegation or a larger instance type, or lower kubelet's max pods"
    )]
    Enis { instance_type: String, enis: u32, addresses: u32 },
    #[error(
        "ENI limit: the profile's maxEnis of {enis} leaves room for {addresses} pod addresses; \
         raise it, or lower kubelet's max pods"
    )]
    MaxEnis { enis: u32, addresses: u32 },
    #[error(
        "address limit: the profile's maxIps is {addresses}; raise it, or lower kubelet's max pods"
    )]
    MaxIps { addresses: u32 },
    #[error(
        "pod limit: the profile's maxPods is {pods}, which includes {host_network} hostNetwork \
         pods; raise it, or give kubelet the same limit"
    )]
    MaxPods { pods: u32, host_network: u32 },
    #[error(
        "subnet full: too few free addresses in {}; free some, or add a subnet tagged \
         kubernetes.io/role/cni",
        list(subnets)
    )]
    SubnetFull { subnets: Vec<SubnetId> },
    #[error(
        "no usable subnet: the pods' subnets are not in this VPC and zone ({zone}), or are tagged \
         kubernetes.io/role/cni=0; check the profile or the ENIConfig"
    )]
    NoSubnet { zone: String },
    #[error(
        "no ENIConfig: custom networking is on, but the ENIConfig that this node names was not \
         found; create it, or set pool.subnets"
    )]
    NoEniConfig,
    #[error(
        "IAM denies ec2:{api}, so the pool cannot grow; add it to the policy of the agent's role"
    )]
    Denied { api: Api },
    #[error(
        "address limit: the node has {addresses} pod addresses, and DISABLE_NETWORK_RESOURCE_PROVISIONING \
         or ENABLE_IMDS_ONLY_MODE forbids asking for more; assign more to its ENIs"
    )]
    NoProvisioning { addresses: u32 },
    #[error("pod limit: with IPv6, a node takes at most {pods} pods; lower kubelet's max pods")]
    Ipv6Pods { pods: u32 },
    #[error(
        "ENI limit: all {enis} ENI slots of the node are in use, and the network {network} has no address left on it; \
         use prefix delegation or a larger instance type, or keep the network's pods to nodes with reservedNetworks"
    )]
    NoSlot { network: NetworkName, enis: u32 },
    #[error("no usable subnet: the network {network} has none in this VPC and zone ({zone})")]
    NoSubnetOfNetwork { network: NetworkName, zone: String },
    #[error(
        "no encryption: the setting encryption is required, and EC2 does not say that Nitro encrypts the traffic of a \
         {instance_type}; use another instance type"
    )]
    Unencrypted { instance_type: String },
}

fn list(subnets: &[SubnetId]) -> String {
    subnets.iter().map(SubnetId::as_str).collect::<Vec<_>>().join(", ")
}

/// Why an ADD waits or is refused.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub enum Cause {
    #[error(transparent)]
    Limit(Limit),
    #[error("IAM denies ec2:{api}; add it to the policy of the agent's role (EC2 says: {detail})")]
    Denied { api: Api, detail: String },
    #[error(
        "EC2 is throttling {api} for this account (RequestLimitExceeded); keep more addresses \
         warm, use prefix delegation, or ask AWS for a higher rate"
    )]
    Throttled { api: Api },
    #[error("EC2 is unreachable ({api}: {detail}); check the node's route to the EC2 endpoint")]
    Unreachable { api: Api, detail: String },
    #[error(
        "the agent has no valid AWS credentials ({detail}); check its ServiceAccount's role or Pod \
         Identity association, the route to STS, and the node's clock"
    )]
    Credentials { detail: String },
    #[error("EC2 rejects {api}: {detail}")]
    Rejected { api: Api, detail: String },
    #[error("{eni} is attached, but its link is not ready on the node; see `podlane doctor`")]
    LinkNotReady { eni: EniId },
    #[error("the node's {addresses} unused addresses are cooling down; see cooldownSeconds")]
    Cooling { addresses: u32 },
    #[error("EC2 has not answered the request for addresses yet")]
    AwaitingEc2,
    #[error("the pool cannot grow until the ledger can be saved ({detail}); make room in /run")]
    LedgerNotSaved { detail: String },
}

/// The kinds of [`Cause`]. Their names are Events' reasons and metrics' labels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortage {
    IamDenied,
    CredentialsFailed,
    Ec2Throttled,
    Ec2Unreachable,
    Ec2Rejected,
    LinkNotReady,
    AddressesCooling,
    AwaitingEc2,
    EniLimit,
    AddressLimit,
    PodLimit,
    SubnetFull,
    NoSubnet,
    NoEniConfig,
    LedgerNotSaved,
    NoEncryption,
}

impl Shortage {
    pub const ALL: [Self; 16] = [
        Self::IamDenied,
        Self::CredentialsFailed,
        Self::Ec2Throttled,
        Self::Ec2Unreachable,
        Self::Ec2Rejected,
        Self::LinkNotReady,
        Self::AddressesCooling,
        Self::AwaitingEc2,
        Self::EniLimit,
        Self::AddressLimit,
        Self::PodLimit,
        Self::SubnetFull,
        Self::NoSubnet,
        Self::NoEniConfig,
        Self::LedgerNotSaved,
        Self::NoEncryption,
    ];
}

impl fmt::Display for Shortage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl Cause {
    /// What a failed call means for a pod that needs it.
    pub fn of(api: Api, failure: &Failure) -> Self {
        match failure {
            Failure::Throttled => Self::Throttled { api },
            Failure::Denied(detail) => Self::Denied { api, detail: detail.clone() },
            Failure::Credentials(detail) => Self::Credentials { detail: detail.clone() },
            Failure::Unreachable(detail) => Self::Unreachable { api, detail: detail.clone() },
            Failure::LedgerNotSaved(detail) => Self::LedgerNotSaved { detail: detail.clone() },
            other => Self::Rejected { api, detail: other.to_string() },
        }
    }

    /// The kind of cause, without its details.
    pub fn reason(&self) -> Shortage {
        match self {
            Self::Limit(limit) => limit.reason(),
            Self::Denied { .. } => Shortage::IamDenied,
            Self::Credentials { .. } => Shortage::CredentialsFailed,
            Self::Throttled { .. } => Shortage::Ec2Throttled,
            Self::Unreachable { .. } => Shortage::Ec2Unreachable,
            Self::Rejected { .. } => Shortage::Ec2Rejected,
            Self::LinkNotReady { .. } => Shortage::LinkNotReady,
            Self::Cooling { .. } => Shortage::AddressesCooling,
            Self::AwaitingEc2 => Shortage::AwaitingEc2,
            Self::LedgerNotSaved { .. } => Shortage::LedgerNotSaved,
        }
    }
}

impl Limit {
    /// The kind of cause, without its details.
    pub fn reason(&self) -> Shortage {
        match self {
            Self::Enis { .. } | Self::MaxEnis { .. } | Self::NoSlot { .. } => Shortage::EniLimit,
            Self::MaxIps { .. } | Self::NoProvisioning { .. } => Shortage::AddressLimit,
            Self::MaxPods { .. } | Self::Ipv6Pods { .. } => Shortage::PodLimit,
            Self::SubnetFull { .. } => Shortage::SubnetFull,
            Self::Unencrypted { .. } => Shortage::NoEncryption,
            Self::NoSubnet { .. } | Self::NoSubnetOfNetwork { .. } => Shortage::NoSubnet,
            Self::NoEniConfig => Shortage::NoEniConfig,
            Self::Denied { .. } => Shortage::IamDenied,
        }
    }
}
