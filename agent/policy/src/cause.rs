//! Whom a denial is put down to.

use std::fmt;

use podlane_abi::Ruling;
use serde::{Deserialize, Serialize};

use crate::policy::Direction;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cause {
    /// The rule that denies, or the policies that isolate the pod and do not allow the connection.
    pub policy: String,
    pub direction: Direction,
}

impl Cause {
    /// The number that stands for it in the maps. It is a digest (FNV-1a), so that counts and denials
    /// keep their meaning from one generation, and one agent, to the next.
    pub fn ruling(&self) -> Ruling {
        let bytes = self.policy.bytes().chain([self.direction as u8]);
        let digest = bytes
            .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        Ruling(digest.clamp(Ruling::NO_RULES.0 + 1, Ruling::UNDECIDED.0 - 1))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.policy, self.direction)
    }
}
