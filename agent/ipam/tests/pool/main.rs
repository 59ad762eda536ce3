//! The ledger and planner against a stand-in for EC2, in virtual time.

mod attributes;
mod ec2;
mod faults;
mod model;
mod modes;
mod profiles;
mod simulated_node;
mod sizing;
