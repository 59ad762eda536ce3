//! The ledger and planner against a stand-in for EC2, in virtual time.

mod attributes;
mod cards;
mod ec2;
mod faults;
mod interference;
mod model;
mod modes;
mod profiles;
mod simulated_node;
mod sizing;
