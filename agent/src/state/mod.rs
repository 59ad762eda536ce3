//! What the agent knows, and every decision that it takes from that.
//!
//! Nothing here does I/O or reads a clock, so all of it is tested without root.

mod configuration;
mod exceptions;
#[cfg(test)]
pub mod fixtures;
mod inventory;
mod ipv6;
mod needs;
mod owners_routing;
mod queue;
mod ranges;
mod readiness;
mod reserve;
mod schedule;
pub mod status;
mod takeover;
mod trunk;
mod wanted;

pub use configuration::{Configuration, NodeCache};
pub use exceptions::exceptions;
pub use inventory::{Addressing, Ec2Answer, Ec2Call, Inventory, PoolId, Saved, Shortfall};
pub use needs::{Needs, WITHOUT_GROUPS};
pub use queue::{AddContext, DelStep, PendingAdd, Queue, Refusal};
pub use readiness::{Health, Readiness};
pub use reserve::Reserve;
pub use schedule::Schedule;
pub use takeover::{MapContents, Predecessors, Takeover, TakeoverPhase};
pub use trunk::{Trunk, Trunking};
pub use wanted::{PodLink, Uplink, UplinkKind, Wanted, host_ports};
