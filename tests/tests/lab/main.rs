//! Tests of the lab itself. If it were more lenient than AWS, a faulty product would pass.

mod commands;
mod ec2;
mod fabric;
mod imds;
