//! Names derived from content.

use sha1::{Digest, Sha1};

pub fn sha1_hex(content: &[u8]) -> String {
    Sha1::digest(content).iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat()
}
