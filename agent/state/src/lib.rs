//! What the agent knows, and every decision that it takes from that.
//!
//! Nothing here does I/O or reads a clock, so all of it is tested without root. The modules
//! [`cluster`], [`datapath`], [`firewall`] and [`host`] hold the plain data that the agent's adapters
//! of the same names read and write.

#![forbid(unsafe_code)]

pub mod accounts;
pub mod cluster;
mod configuration;
pub mod datapath;
pub mod digest;
mod exceptions;
pub mod firewall;
#[cfg(test)]
mod fixtures;
pub mod host;
mod inventory;
mod ipv6;
pub mod nat;
mod needs;
pub mod notices;
mod owners_routing;
pub mod peer_classes;
pub mod pod;
mod queue;
mod ranges;
mod readiness;
mod reserve;
mod schedule;
pub mod status;
mod takeover;
mod trunk;
mod uplink_routing;
mod wanted;

pub use configuration::{Configuration, NodeCache};
pub use exceptions::exceptions;
pub use inventory::{Addressing, Ec2Answer, Ec2Call, Inventory, PoolId, Saved, Shortfall};
pub use needs::{Needs, WITHOUT_GROUPS, network_of};
use podlane_settings as settings;
pub use queue::{AddContext, DelStep, PendingAdd, Queue, Refusal};
pub use readiness::{Health, Readiness};
pub use reserve::Reserve;
pub use schedule::Schedule;
pub use takeover::{MapContents, Predecessors, Takeover, TakeoverPhase};
pub use trunk::{Trunk, Trunking};
pub use uplink_routing::UplinkRouting;
pub use wanted::{PodLink, Uplink, UplinkKind, Wanted};
