//! podlane's address management, with no I/O: ledger, planner, profiles and pod capacity.
//!
//! [`Pool`] is a state machine that one task drives. It reads no clock: time is an argument, in
//! milliseconds since boot, which stays valid across restarts of the agent.
//!
//! At start-up, build it with [`Pool::new`] from the saved [`Ledger`] if there is one, and
//! [`Pool::adopt`] the running pods that the ledger does not know. Then, after every event:
//!
//! 1. Tell it what happened: [`Pool::release`], [`Pool::complete`], [`Pool::set_policy`].
//! 2. Configure the ENIs of [`Pool::links`], and report them with [`Pool::set_ready`].
//! 3. Offer each waiting ADD, oldest first, to [`Pool::allocate`]. One that reaches its deadline
//!    fails with the [`Cause`] of its last [`Answer::Wait`].
//! 4. Report the ADDs that still wait, and the rest of the [`Load`], with [`Pool::set_load`].
//! 5. Ask [`Pool::plan`] for an EC2 call. At most one is in flight at a time.
//! 6. If [`Pool::take_changed`], save [`Pool::ledger`]. Only then start the call and answer ADDs.
//! 7. Sleep until the next event or [`Pool::next_wake`].
//!
//! [`Profiles::select`] chooses the [`Policy`], and [`capacity`] defines how many pods fit.
//! [`Prefix`] is to IPv6 what the pool is to IPv4. Each [`Network`] has a pool of its own, and [`share_slots`] must
//! be called before any of a node's pools allocates or plans.

#![forbid(unsafe_code)]

mod action;
pub mod capacity;
mod cause;
mod expression;
mod history;
mod ids;
mod instance;
mod ipv6_only;
mod ledger;
mod network;
mod options;
mod policy;
mod pool;
mod prefix;
mod profile;
mod random_address;
mod selector;
mod topology;
mod trunk;

pub use action::{
    Action, Amount, Api, Attachment, EniKind, EniView, Failure, NewEni, Outcome, Reply, SubnetView,
    tags,
};
pub use cause::{Cause, Limit, Shortage};
pub use expression::{Expression, ExpressionError, MaxPods, Variables};
pub use ids::{EniId, IdError, Key, Mac, SecurityGroupId, SubnetId};
pub use instance::{Instance, Ipv6Facts, Limits, NetworkCard, PrimaryEni};
pub use ipv6_only::Ipv6OnlyNode;
pub use ledger::{Allocation, Eni, Lease, Ledger, Owner, router};
pub use network::{LabelsUnknown, Namespaces, Network, NetworkName, Subnets};
pub use options::{
    AttachOptions, ConnectionTracking, EnaExpress, EniOption, EniOptions, Features,
    TrackingTimeouts,
};
pub use policy::{Housekeeping, Ipv6Use, Placement, Policy, PoolSettings, Target};
pub use pool::{
    AddressTaken, Answer, EniState, EniSummary, ImdsListing, Ipv6Summary, Load, Ownership, Pool,
    Room, Start, Summary, share_slots,
};
pub use prefix::{Claim, HeldPrefix, Prefix, PrefixCall, PrefixEni, PrefixOutcome, held_prefixes};
pub use profile::{EniConfig, EniConfigKeys, Profile, Profiles, Selection};
pub use selector::{Match, NodeRole, Operator, Requirement, Taint, TaintEffect, TaintMatch};
pub use topology::{
    Exit, Gateway, GatewayService, PrefixList, RouteTable, Topology, VpcRoute, VpcSubnet,
};
pub use trunk::Trunk;

/// Milliseconds: since boot for a moment, or plain for a duration.
pub type Millis = u64;

const SECOND: Millis = 1000;
const MINUTE: Millis = 60 * SECOND;

/// The size of a collection on one node, which is always far below `u32::MAX`.
fn count(items: impl IntoIterator) -> u32 {
    items.into_iter().fold(0, |n, _| n + 1)
}
