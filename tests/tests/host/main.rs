//! Nodes that have other people's rules, routes, links and addresses on them.
//!
//! Most tests give one set-up to a podlane node and to a node with aws-node's rules, and demand the
//! same outcome from both. The kernel's own forwarding is therefore the judge.

mod addresses;
mod differential;
mod explain;
mod firewall;
mod handoff;
mod helpers;
mod pair;
mod protocols;
mod random_rules;
mod real_firewalls;
mod routers;
mod routes;
mod site;
mod translation;
mod tunnel;
