//! The faults that the lab can inject, and the changes that others can make to the account.

use std::net::IpAddr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{Allow, Call, EniSpec, SubnetSpec};

/// A fault, or a change from outside. Of the faults on calls, the oldest that matches applies.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Subcommand)]
pub enum Fault {
    /// Refuse calls as over the rate limit
    Throttle(Calls),
    /// Refuse calls as IAM would
    Deny(Calls),
    /// Refuse calls with an error code
    Error {
        #[command(flatten)]
        calls: Calls,
        #[arg(long, default_value = "InternalError")]
        code: String,
    },
    /// Carry out calls late
    Delay {
        #[command(flatten)]
        calls: Calls,
        #[arg(long)]
        millis: u64,
    },
    /// Hold calls until `clear`, and carry them out then, even if the caller has gone
    Stall(Calls),
    /// Carry out calls, and hold their replies until `clear`
    StallReply(Calls),
    /// Carry out calls, and close the connection instead of replying
    LoseReply(Calls),
    /// Close the connection without carrying out the call
    Disconnect(Calls),
    /// Keep a node's IMDS at what it says now, until `clear`
    FreezeImds { node: String },
    /// Make a node's IMDS answer 503, until `clear`
    BreakImds { node: String },
    /// Make a node's IMDS give every ENI the device number 0, as it does just after an attach, until `clear`
    UnnumberImds { node: String },
    /// Keep the VPC resource controller from making trunks and branches, until `clear`
    StallController,
    /// End all the faults above, and let held calls go
    Clear,
    /// Set the hop limit of a node's IMDS (1 at first), and whether it answers without a token
    OpenImds {
        node: String,
        hops: u8,
        #[arg(long)]
        without_token: bool,
    },
    /// Have branch ENIs made in this subnet, as they are after a change of the node's ENIConfig
    BranchSubnet { subnet: String },
    /// Set how far IMDS lags behind EC2 (500 ms at first)
    ImdsLag { millis: u64 },
    /// Set how stale EC2's descriptions of ENIs are, and how long a new one is not found (0 at first)
    DescribeLag { millis: u64 },
    /// Set how long an attached ENI takes to appear in its node (300 ms at first)
    AttachTime { millis: u64 },
    /// Set how long a detach takes (1000 ms at first)
    DetachTime { millis: u64 },
    /// Set how long a deleted pod's branch ENI keeps its VLAN id (60000 ms at first)
    BranchCooldown { millis: u64 },
    /// Put at most this many items on a page, whatever size was asked for
    ShortPages { items: usize },
    /// Take a secondary address, or the prefix that holds it, from its ENI
    RemoveAddress { address: IpAddr },
    /// Assign secondary addresses, or prefixes, to an ENI
    AddAddresses {
        eni: String,
        count: usize,
        #[arg(long)]
        prefixes: bool,
    },
    /// Assign an IPv6 prefix to an ENI, and print it
    AddIpv6Prefix { eni: String },
    /// Detach an ENI at once
    DetachEni { eni: String },
    /// Detach an ENI at once, and delete it
    RemoveEni { eni: String },
    /// Create an ENI, and print its id
    AddEni(EniSpec),
    /// Take a subnet's free addresses
    FillSubnet {
        subnet: String,
        /// How many to leave
        #[arg(long, default_value_t = 0)]
        leave: usize,
    },
    /// Take one address of every free /28 in a subnet
    FragmentSubnet { subnet: String },
    /// Give back what `fill-subnet` and `fragment-subnet` took
    FreeSubnet { subnet: String },
    /// Add a range to the VPC
    AddVpcRange { cidr: Ipv4Net },
    /// Add a subnet, and print its id
    AddSubnet(SubnetSpec),
    /// Set a tag on a node, a subnet or an ENI; with no value, remove it
    Tag { resource: String, key: String, value: Option<String> },
    /// The same as `lab group add`
    #[command(skip)]
    AddGroup { name: String, allow: Vec<Allow> },
    /// Attach a trunk ENI to a node, and print its id
    AddTrunk { node: String },
    /// Make a branch ENI on a node's trunk, and print its id
    AddBranch { node: String, groups: Vec<String> },
    /// Put an ENI in one security group, in place of those that it is in
    SetSecurityGroup { eni: String, group: String },
    /// Deliver an address to a node's primary ENI and let the node send from it, as a VPC route would
    Route { address: IpAddr, node: String },
}

/// The EC2 calls that a fault applies to.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub struct Calls {
    /// An action, a pattern such as 'Describe*', or 'mutating'
    #[arg(default_value = "*")]
    pub action: String,
    /// Only calls from this node
    #[arg(long)]
    pub node: Option<String>,
    /// Let this many pass first
    #[arg(long, default_value_t = 0)]
    pub skip: usize,
    /// End after this many [default: until `clear`]
    #[arg(long)]
    pub count: Option<usize>,
}

impl Calls {
    pub fn to(action: &str) -> Self {
        Self { action: action.into(), node: None, skip: 0, count: None }
    }

    pub fn all() -> Self {
        Self::to("*")
    }

    pub fn mutating() -> Self {
        Self::to("mutating")
    }

    #[must_use]
    pub fn from(self, node: &str) -> Self {
        Self { node: Some(node.into()), ..self }
    }

    #[must_use]
    pub fn skip(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    #[must_use]
    pub fn times(self, count: usize) -> Self {
        Self { count: Some(count), ..self }
    }

    pub(crate) fn names(&self, action: &str) -> bool {
        self.action == "mutating" || WildMatch::new(&self.action).matches(action)
    }

    /// Returns whether the fault applies to this call, and counts the call if it matches.
    pub(crate) fn applies_to(&mut self, call: &Call) -> bool {
        let matches = self.names(&call.action)
            && (self.action != "mutating" || call.is_mutating())
            && (self.node.is_none() || self.node == call.node);
        if !matches || self.count == Some(0) {
            return false;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.count = self.count.map(|left| left - 1);
        true
    }
}
