//! The eBPF programs and their maps: loading, pinning, attaching and filling them.
//!
//! Everything is pinned, so packets flow whether or not an agent runs.

mod admissions;
mod attach;
mod flows;
mod load;
mod maps;
mod mirror;
mod node;
mod pins;
mod services;
mod sweeper;
mod sys;

pub use attach::{Attacher, Mechanism, detach_all, unattached};
pub use flows::FlowTable;
pub use load::{Loaded, check_kernel, load, verify};
pub use maps::{Counters, PINS, open, transport, transport_number};
pub use mirror::ProxiedRanges;
pub use node::{NodeMaps, Options, Ranges};
pub use pins::HeldPins;
pub use services::{ServiceMaps, Target};
pub use sweeper::{FlowSweeper, HeavyUsers};
pub use sys::record;
