//! The compiler through its public interface, with a stand-in for the maps.

mod blocks;
mod budgets;
mod listing;
mod node;
mod own_node;
mod reading;
mod remote_ends;
mod scopes;
