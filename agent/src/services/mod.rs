//! Services. In every mode the programs learn which addresses a proxy may rewrite. In `ebpf` mode
//! they also get each frontend's backends.

mod backends;
mod catalog;
mod health;
mod leftovers;
mod names;
mod proxied;
mod service;
mod slice;
mod sync;

pub use names::{ServiceName, ServiceNames};
pub use sync::start;
