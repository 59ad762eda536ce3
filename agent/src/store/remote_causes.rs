//! The names of what the rules of other nodes' pods can deny a connection for.
//!
//! A large cluster has tens of thousands, and new ones come with its pods. The file therefore has one
//! on each line, and is only added to until about half of it is out of date.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::Write,
};

use anyhow::{Context, Result};
use podlane_abi::Ruling;
use podlane_policy::Cause;

use super::path;
use crate::host::files;

const FILE: &str = "policy-remote-causes.jsonl";
/// A file with fewer lines is never worth writing anew.
const FEW: usize = 1024;

/// A file that is missing has none. Its last line may be unfinished.
pub fn read_remote_causes() -> Vec<Cause> {
    let text = fs::read(path(FILE)).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect()
}

#[derive(Default)]
pub struct RemoteCauseFile {
    rulings: HashSet<u32>,
    /// With more lines, it is written anew. Absent until this agent has written it, and after a failure.
    most: Option<usize>,
}

impl RemoteCauseFile {
    pub fn has(&self, ruling: Ruling) -> bool {
        self.rulings.contains(&ruling.0)
    }

    /// Adds the `new` causes, or replaces the file's with `all`. Says whether the file has changed.
    pub fn keep_up<I: Iterator<Item = Cause>>(
        &mut self,
        new: Vec<Cause>,
        all: impl FnOnce() -> I,
    ) -> Result<bool> {
        let Some(most) = self.most.take().filter(|&most| self.rulings.len() <= most) else {
            self.rulings = HashSet::new();
            files::write(&path(FILE), &self.lines(all())?, 0o600)?;
            self.most = Some(FEW.max(2 * self.rulings.len()));
            return Ok(true);
        };
        let lines = self.lines(new.into_iter())?;
        if !lines.is_empty() {
            let file = File::options().append(true).open(path(FILE));
            file.and_then(|mut file| file.write_all(&lines))
                .with_context(|| format!("cannot add to {FILE}"))?;
        }
        self.most = Some(most);
        Ok(!lines.is_empty())
    }

    /// The lines of the causes that the file lacks, which it is taken to have from now on.
    fn lines(&mut self, causes: impl Iterator<Item = Cause>) -> Result<Vec<u8>> {
        let mut lines = Vec::new();
        for cause in causes.filter(|cause| self.rulings.insert(cause.ruling().0)) {
            serde_json::to_writer(&mut lines, &cause)?;
            lines.push(b'\n');
        }
        Ok(lines)
    }
}
