//! Both major versions of containerd, each in a folder of its own.

use anyhow::{Context, Result};
use podlane_lab::Containerd;

use super::debian;

pub fn both_versions() -> Result<()> {
    let mut missing =
        Containerd::BOTH.into_iter().filter(|version| version.program("ctr").is_err());
    missing.try_for_each(|version| {
        unpack(version).with_context(|| {
            let folder = version.folder().join("usr/bin");
            format!(
                "cannot get containerd {}; put containerd, its shim and ctr in {}",
                version.major(),
                folder.display()
            )
        })
    })
}

/// Prefers the machine's own release, and otherwise turns to a Debian suite that has the version.
fn unpack(version: Containerd) -> Result<()> {
    let prefix = format!("{}.", version.major());
    let offered = debian::versions("containerd")?;
    if let Some(found) = offered.iter().find(|offer| offer.starts_with(&prefix)) {
        return debian::unpack_in(&version.folder(), &[&format!("containerd={found}")]);
    }
    let suite = match version {
        Containerd::V1 => "bookworm",
        Containerd::V2 => "forky",
    };
    debian::Suite::open(suite, podlane_lab::image::architecture())?
        .unpack(&version.folder(), &["containerd"])
}
