//! The EC2 calls that the planner asks for and their outcomes, as plain data.

use std::{collections::BTreeMap, fmt, net::Ipv4Addr};

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{
    AttachOptions, EnaExpress, EniId, EniOption, Mac, NetworkName, SecurityGroupId, SubnetId,
    TrackingTimeouts, capacity::PREFIX_SIZE,
};

/// Tag keys. They are aws-node's, so that scoped IAM policies and clean-up tools keep working,
/// and either program can take over the other's ENIs.
pub mod tags {
    /// On an ENI: the instance that it was made for.
    pub const INSTANCE: &str = "node.k8s.amazonaws.com/instance_id";
    /// On an ENI: when it was made, in RFC 3339.
    pub const CREATED_AT: &str = "node.k8s.amazonaws.com/createdAt";
    /// On an ENI: the cluster that it was made for.
    pub const CLUSTER: &str = "cluster.k8s.amazonaws.com/name";
    /// On an ENI of a named cluster, with its value. EKS's controller deletes leaked ENIs by it.
    pub const OWNER: (&str, &str) = ("eks:eni:owner", "amazon-vpc-cni");
    /// On an ENI: `true` keeps podlane's hands off.
    pub const NO_MANAGE: &str = "node.k8s.amazonaws.com/no_manage";
    /// On an ENI: the network whose pods it carries. This key is podlane's own. Such an ENI also has [`NO_MANAGE`], so that
    /// aws-node and earlier releases put no pod on it.
    pub const NETWORK: &str = "podlane.io/network";
    /// On a subnet: offers it to pods, or withholds it with the value `0`.
    pub const SUBNET_ROLE: &str = "kubernetes.io/role/cni";
    /// On a subnet, followed by a cluster's name: reserves it for the clusters so named.
    pub const SUBNET_CLUSTER: &str = "cni.networking.k8s.aws/cluster/";
}

/// One EC2 call. Address blocks are /32s for single addresses and /28s for prefixes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// List the ENIs on this instance's default network card: [`Reply::Enis`].
    DescribeEnis,
    /// List the subnets in this instance's VPC and zone: [`Reply::Subnets`].
    DescribeSubnets,
    /// List unattached ENIs with this tag: [`Reply::Strays`].
    FindStrays {
        tag: String,
        value: String,
    },
    /// Not idempotent: [`Reply::Assigned`].
    Assign {
        eni: EniId,
        amount: Amount,
    },
    /// Give blocks of one kind back.
    Unassign {
        eni: EniId,
        blocks: Vec<Ipv4Net>,
    },
    /// Idempotent by its token: [`Reply::Created`].
    Create(NewEni),
    /// [`Reply::Attached`].
    Attach {
        eni: EniId,
        device_index: u32,
        #[serde(default)]
        options: AttachOptions,
    },
    /// Have EC2 delete the ENI with the instance.
    DeleteOnTermination {
        eni: EniId,
        attachment: String,
    },
    Detach {
        eni: EniId,
        attachment: String,
    },
    Delete {
        eni: EniId,
    },
    /// Add tags, or change their values.
    Tag {
        eni: EniId,
        tags: BTreeMap<String, String>,
    },
    SetSecurityGroups {
        eni: EniId,
        groups: Vec<SecurityGroupId>,
    },
    SetOption {
        eni: EniId,
        option: EniOption,
    },
}

impl Action {
    pub fn api(&self) -> Api {
        match self {
            Self::DescribeEnis | Self::FindStrays { .. } => Api::DescribeNetworkInterfaces,
            Self::DescribeSubnets => Api::DescribeSubnets,
            Self::Assign { .. } => Api::AssignPrivateIpAddresses,
            Self::Unassign { .. } => Api::UnassignPrivateIpAddresses,
            Self::Create(_) => Api::CreateNetworkInterface,
            Self::Attach { .. } => Api::AttachNetworkInterface,
            Self::DeleteOnTermination { .. }
            | Self::SetSecurityGroups { .. }
            | Self::SetOption { .. } => Api::ModifyNetworkInterfaceAttribute,
            Self::Tag { .. } => Api::CreateTags,
            Self::Detach { .. } => Api::DetachNetworkInterface,
            Self::Delete { .. } => Api::DeleteNetworkInterface,
        }
    }

    /// Whether the saved ledger must say that the call is under way. One that is found again from a
    /// description, and may be repeated, stays out of it: earlier releases could not read it.
    pub(crate) fn is_recorded(&self) -> bool {
        self.api().mutates()
            && !matches!(
                self,
                Self::Tag { .. } | Self::SetSecurityGroups { .. } | Self::SetOption { .. }
            )
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DescribeEnis => write!(f, "list the instance's ENIs"),
            Self::DescribeSubnets => write!(f, "list the zone's subnets"),
            Self::FindStrays { .. } => write!(f, "look for leaked ENIs"),
            Self::Assign { eni, amount } => write!(f, "assign {amount} to {eni}"),
            Self::Unassign { eni, blocks } => {
                let blocks: Vec<_> = blocks.iter().map(ToString::to_string).collect();
                write!(f, "unassign {} from {eni}", blocks.join(", "))
            }
            Self::Create(new) => write!(f, "create an ENI with {} in {}", new.amount, new.subnet),
            Self::Attach { eni, device_index, .. } => {
                write!(f, "attach {eni} as device {device_index}")
            }
            Self::DeleteOnTermination { eni, .. } => write!(f, "tie {eni} to the instance's life"),
            Self::Detach { eni, .. } => write!(f, "detach {eni}"),
            Self::Delete { eni } => write!(f, "delete {eni}"),
            Self::SetOption { eni, option: EniOption::Express(_) } => {
                write!(f, "set ENA Express on {eni}")
            }
            Self::SetOption { eni, .. } => {
                write!(f, "set the connection tracking timeouts of {eni}")
            }
            Self::Tag { eni, .. } => write!(f, "tag {eni}"),
            Self::SetSecurityGroups { eni, .. } => {
                write!(f, "give {eni} the primary ENI's security groups")
            }
        }
    }
}

/// The EC2 actions that podlane calls, named as IAM names them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Api {
    AssignIpv6Addresses,
    AssignPrivateIpAddresses,
    AttachNetworkInterface,
    CreateNetworkInterface,
    CreateTags,
    DeleteNetworkInterface,
    DescribeInstanceTypes,
    DescribeNatGateways,
    DescribeNetworkInterfaces,
    DescribePrefixLists,
    DescribeRouteTables,
    DescribeSubnets,
    DescribeTags,
    DetachNetworkInterface,
    ModifyNetworkInterfaceAttribute,
    UnassignPrivateIpAddresses,
}

impl Api {
    pub const ALL: [Self; 16] = [
        Self::AssignIpv6Addresses,
        Self::AssignPrivateIpAddresses,
        Self::AttachNetworkInterface,
        Self::CreateNetworkInterface,
        Self::CreateTags,
        Self::DeleteNetworkInterface,
        Self::DescribeInstanceTypes,
        Self::DescribeNatGateways,
        Self::DescribeNetworkInterfaces,
        Self::DescribePrefixLists,
        Self::DescribeRouteTables,
        Self::DescribeSubnets,
        Self::DescribeTags,
        Self::DetachNetworkInterface,
        Self::ModifyNetworkInterfaceAttribute,
        Self::UnassignPrivateIpAddresses,
    ];

    pub fn mutates(self) -> bool {
        !matches!(
            self,
            Self::DescribeInstanceTypes
                | Self::DescribeNatGateways
                | Self::DescribeNetworkInterfaces
                | Self::DescribePrefixLists
                | Self::DescribeRouteTables
                | Self::DescribeSubnets
                | Self::DescribeTags
        )
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// How much to ask EC2 for. One call takes one kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Amount {
    Addresses(u32),
    Prefixes(u32),
}

impl Amount {
    pub fn addresses(self) -> u32 {
        match self {
            Self::Addresses(n) => n,
            Self::Prefixes(n) => n * PREFIX_SIZE,
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addresses(1) => write!(f, "1 address"),
            Self::Addresses(n) => write!(f, "{n} addresses"),
            Self::Prefixes(1) => write!(f, "1 prefix"),
            Self::Prefixes(n) => write!(f, "{n} prefixes"),
        }
    }
}

/// Every parameter of a create call, because a repeat must be identical for its token to count.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewEni {
    pub token: String,
    pub subnet: SubnetId,
    pub security_groups: Vec<SecurityGroupId>,
    pub tracking: TrackingTimeouts,
    pub amount: Amount,
    /// It gets an IPv6 prefix too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub with_ipv6_prefix: bool,
    /// All tags but [`tags::CREATED_AT`].
    pub tags: BTreeMap<String, String>,
    /// Unix seconds.
    pub created_at: u64,
}

/// How an ENI is attached to this instance.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub id: String,
    pub device_index: u32,
    pub delete_on_termination: bool,
}

/// An ENI as EC2 describes it, possibly some time ago.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EniView {
    pub id: EniId,
    pub mac: Mac,
    pub address: Ipv4Addr,
    pub subnet_id: SubnetId,
    pub subnet: Ipv4Net,
    /// Secondary addresses and prefixes.
    pub blocks: Vec<Ipv4Net>,
    pub security_groups: Vec<SecurityGroupId>,
    pub tracking: TrackingTimeouts,
    pub express: EnaExpress,
    pub attachment: Option<Attachment>,
    pub tags: BTreeMap<String, String>,
    /// Unix seconds, from [`tags::CREATED_AT`].
    pub created_at: Option<u64>,
    pub kind: EniKind,
    /// The network card that it is attached to.
    pub card: u32,
    pub ipv6_prefixes: Vec<Ipv6Net>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EniKind {
    Plain,
    /// An Elastic Fabric Adapter that carries IP too.
    Efa,
    Trunk,
    /// Any other, such as a branch or an adapter that has no IP.
    Special,
}

impl EniView {
    pub fn is_hands_off(&self) -> bool {
        let is_marked = self
            .tags
            .get(tags::NO_MANAGE)
            .is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
        is_marked && self.network().is_none()
    }

    pub fn network(&self) -> Option<NetworkName> {
        self.tags.get(tags::NETWORK)?.parse().ok()
    }

    /// Whether podlane, or aws-node before it, made this ENI for an instance. EKS's controller gives a
    /// branch the same tag, and it is a plain ENI until it has joined its trunk, but it has no creation tag.
    pub fn is_made_for(&self, instance_id: &str) -> bool {
        self.kind == EniKind::Plain
            && !self.is_hands_off()
            && self.tags.get(tags::INSTANCE).is_some_and(|id| id == instance_id)
            && (self.attachment.is_some() || self.created_at.is_some())
    }

    /// Whether the instance may give this ENI up once its pods with IPv4 addresses have gone.
    pub fn is_disposable_by(&self, instance_id: &str) -> bool {
        self.is_made_for(instance_id) && (self.ipv6_prefixes.is_empty() || self.network().is_some())
    }
}

/// A subnet as EC2 describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SubnetView {
    pub id: SubnetId,
    pub range: Ipv4Net,
    pub free: u32,
    pub tags: BTreeMap<String, String>,
}

/// What came of an [`Action`].
pub type Outcome = Result<Reply, Failure>;

/// The answer to a call that worked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    Enis(Vec<EniView>),
    Subnets(Vec<SubnetView>),
    Strays(Vec<EniView>),
    Assigned(Vec<Ipv4Net>),
    Created(Box<EniView>),
    /// The attachment's id.
    Attached(String),
    Done,
}

/// Why a call did not work. After any but [`Failure::Unreachable`], it changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the account's request rate is exceeded")]
    Throttled,
    #[error("not authorised: {0}")]
    Denied(String),
    /// There are no credentials, or EC2 does not take them. IAM was not asked.
    #[error("no valid credentials: {0}")]
    Credentials(String),
    #[error("the subnet has too few free addresses")]
    SubnetFull,
    #[error("the subnet has no free /28")]
    NoFreePrefix,
    #[error("the ENI takes no more addresses")]
    EniFull,
    #[error("the instance takes no more ENIs")]
    NoEniSlot,
    #[error("the device index is taken")]
    IndexTaken,
    #[error("the ENI is attached")]
    InUse,
    #[error("the ENI, attachment or address is gone, or not visible yet")]
    NotFound,
    /// No usable answer came, so the call may or may not have taken effect.
    #[error("no answer: {0}")]
    Unreachable(String),
    #[error("{0}")]
    Rejected(String),
    /// The call was not made, because the ledger that announces it could not be saved.
    #[error("{0}")]
    LedgerNotSaved(String),
}

impl Failure {
    /// Whether the call was stopped before EC2 looked at what it asked for.
    pub(crate) fn is_before_ec2(&self) -> bool {
        matches!(
            self,
            Self::Throttled | Self::Denied(_) | Self::Credentials(_) | Self::LedgerNotSaved(_)
        )
    }
}
