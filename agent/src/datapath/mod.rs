//! The eBPF programs and their maps: loading, pinning, attaching and filling them.
//!
//! Everything is pinned, so packets flow whether or not an agent runs.

mod attach;
mod flows;
mod janitor;
mod load;
mod maps;
mod mirror;
mod node;
mod ranges;
mod services;
mod sys;

pub use attach::{Attacher, Mechanism, detach_all, unattached};
pub use flows::FlowTable;
pub use janitor::Janitor;
pub use load::{Loaded, check_kernel, load, verify};
pub use maps::{Counters, PINS, open, transport, transport_number};
pub use mirror::ProxiedRanges;
pub use node::{NodeMaps, Options};
pub use ranges::{Ranges, ranges};
pub use services::{ServiceMaps, Target};
pub use sys::record;
