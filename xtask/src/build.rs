//! The static binaries.

pub fn binaries() -> anyhow::Result<std::path::PathBuf> {
    anyhow::bail!("pass --bin-dir, or set PODLANE_BIN_DIR")
}
