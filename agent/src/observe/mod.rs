//! Following connections as they open, close or are denied: for `podlane observe`, and for the
//! agent's connection log.

mod connection_log;
mod records;
mod watcher;

pub use connection_log::ConnectionLogger;
pub use watcher::{INTERVAL, Watcher};
