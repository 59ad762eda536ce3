//! Errors as the CNI specification words them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The specification's error codes. It leaves those from 100 to each plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Code(pub u32);

impl Code {
    pub const INCOMPATIBLE_VERSION: Self = Self(1);
    pub const UNSUPPORTED_FIELD: Self = Self(2);
    pub const UNKNOWN_CONTAINER: Self = Self(3);
    pub const INVALID_ENVIRONMENT: Self = Self(4);
    pub const IO_FAILURE: Self = Self(5);
    pub const UNDECODABLE: Self = Self(6);
    pub const INVALID_CONFIG: Self = Self(7);
    pub const TRY_AGAIN_LATER: Self = Self(11);
    /// The node has no address for the pod.
    pub const NO_ADDRESS: Self = Self(100);
    pub const HOST_PORT_TAKEN: Self = Self(101);
    /// The pod's network could not be set up, or is not as it was set up.
    pub const WIRING: Self = Self(102);

    pub fn because(self, message: impl fmt::Display) -> Error {
        Error { code: self, msg: message.to_string() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    pub msg: String,
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.msg)
    }
}

impl std::error::Error for Error {}
