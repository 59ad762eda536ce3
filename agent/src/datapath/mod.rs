//! The eBPF programs and their maps: loading, pinning, attaching and filling them.
//!
//! Everything is pinned, so packets flow whether or not an agent runs.

mod admissions;
mod attach;
mod denials;
mod dns;
mod dry_run;
mod flows;
mod load;
mod lookups;
mod maps;
mod migration;
mod mirror;
mod node;
mod objects;
mod pins;
mod pod_drops;
mod policy;
mod services;
mod sweeper;
mod sys;
mod table;
mod trace;
mod traffic;

pub use attach::{Attacher, Mechanism, detach_all, detach_filter, unattached};
pub use denials::{Denials, finding_in};
pub use dns::{DnsMaps, HostLookups, observe_dns};
pub use dry_run::{DryRun, Handling, Probe, Stored};
pub use flows::FlowTable;
pub use load::{Loaded, Programs, load, verify};
pub use lookups::Lookups;
pub use maps::{Counters, PINS, families, transport, transport_number};
pub use mirror::ProxiedRanges;
pub use node::{NodeMaps, Options, Ranges, WayOut};
pub use objects::check_kernel;
pub use pins::HeldPins;
pub use pod_drops::{PodDrops, pod_drops};
pub use policy::{PolicyMaps, SubjectsInForce, are_policy_maps_blank};
pub use services::{ServiceMaps, Target};
pub use sweeper::{FlowSweeper, HeavyUsers};
pub use trace::{TraceRing, TraceSwitch};
pub use traffic::{ConnectionBytes, forget_traffic, is_counting_off, traffic_counts};
