//! The guides of the manual, run as they are written, and the manual's links.
//!
//! Three guides need a cluster that another suite has already: `operations::migration` follows
//! migrate.md, `policy::default_deny` follows lock-down.md, and `traffic::cluster::costs` follows
//! traffic-cost.md.

mod cluster;
mod comparison;
mod links;
