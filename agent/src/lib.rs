//! The podlane node agent and the operator's commands.
//!
//! The agent's decisions are in [`state`], which does no I/O. [`daemon`] is the event loop that feeds
//! it and carries its decisions out through the adapters: [`network`], [`cloud`], [`cluster`] and
//! [`store`]. docs/contributing/architecture.md says what each module may touch.

mod allowances;
pub mod api;
mod audience;
pub mod cli;
mod clock;
pub mod cluster;
pub mod daemon;
pub mod datapath;
mod doctor;
pub mod firewall;
mod heap;
pub mod host;
mod hosts;
mod inspect;
mod listener;
mod logging;
mod max_pods;
mod names;
pub mod network;
pub mod notices;
mod observe;
mod parties;
pub mod policy;
mod predict;
mod probe;
mod queries;
mod query;
mod readable;
mod remote_pods;
pub mod report;
pub mod services;
pub mod store;
pub mod takeover;
mod traffic;
mod uninstall;
pub mod vpc_routes;
mod watchdog;

pub use podlane_cloud as cloud;
pub use podlane_settings as settings;
pub use podlane_state::{self as state, digest, pod};

#[cfg(test)]
fn test_settings(yaml: &str) -> settings::Settings {
    settings::parse("test".as_ref(), yaml, &settings::Environment::default()).unwrap().settings
}
