//! The lab itself: a judge that is lenient would pass a faulty product.

mod commands;
mod ec2;
mod fabric;
mod imds;
