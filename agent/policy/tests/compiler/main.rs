//! The compiler through its public interface, with a stand-in for the maps.

mod budgets;
mod listing;
mod node;
mod reading;
mod scopes;
