//! The commands of `kubectl podlane`.
//!
//! They speak only to the API server, and build wherever kubectl runs.

mod cluster;
pub mod completion;
pub mod inspect;
mod migrate;

pub use cluster::explain;
pub use migrate::Migrate;
