//! EC2 and IMDS.
