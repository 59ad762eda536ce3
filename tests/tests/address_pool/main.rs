//! Address management with the real binaries, judged by what the simulated cloud holds.

mod calculator;
mod crashes;
mod credentials;
mod ec2;
mod modes;
mod moto;
mod pools;
mod settings;
mod support;
