//! Following connections as they open, close or are denied: for `observe`, `map` and `suggest`, and for the
//! agent's connection log.

mod connection_log;
mod connections;
mod edges;
mod otlp;
mod records;
mod watcher;

pub use connection_log::ConnectionLogger;
pub use connections::{is_allowed, outcome};
pub use edges::EdgeTotals;
pub use records::Interest;
pub use watcher::{INTERVAL, Watcher};
