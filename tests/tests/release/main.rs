//! The tests that take minutes of CPU and that only a release needs. `cargo xtask release-check`
//! runs them.

mod cargo_install;
mod doctor;
