//! The file format of support bundles.

use std::{io::Write, path::Path, time::SystemTime};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};

/// A compressed tar archive whose files are all in the folder `podlane-support`.
pub struct Archive<W: Write>(tar::Builder<GzEncoder<W>>);

impl<W: Write> Archive<W> {
    pub fn new(writer: W) -> Self {
        Self(tar::Builder::new(GzEncoder::new(writer, Compression::default())))
    }

    pub fn add(&mut self, name: &str, content: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
        Ok(self.0.append_data(&mut header, Path::new("podlane-support").join(name), content)?)
    }

    pub fn finish(self) -> Result<W> {
        Ok(self.0.into_inner()?.finish()?)
    }
}
