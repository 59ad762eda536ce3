//! Puts what the compiler decides into the maps, and keeps the words for it in a file.

use anyhow::Result;
use podlane_policy::Compiler;
use tokio::sync::mpsc;

use super::{Causes, audit::AuditLog};
use crate::{
    datapath::{Denials, PolicyMaps},
    heap, store,
};

pub struct Writer {
    pub maps: PolicyMaps,
    denials: Denials,
    causes: Causes,
    audit: AuditLog,
    /// The generation that the file describes, once this agent has written it.
    listed: Option<u32>,
    changed: mpsc::Sender<()>,
}

impl Writer {
    /// `changed` is told whenever open connections must be judged again.
    pub fn open(compiler: &mut Compiler, changed: mpsc::Sender<()>) -> Result<Self> {
        let maps = PolicyMaps::open()?;
        compiler.start_over(maps.generation());
        Ok(Self {
            maps,
            denials: Denials::open()?,
            causes: Causes::default(),
            audit: AuditLog::default(),
            listed: None,
            changed,
        })
    }

    pub fn write(&mut self, compiler: &mut Compiler, is_audit: bool) -> Result<()> {
        let outcome = self.maps.write(compiler.update(), is_audit);
        if outcome.is_err() {
            compiler.start_over(self.maps.generation());
        }
        if !matches!(outcome, Ok(false)) {
            // A full channel means that the agent has yet to hear of the last change.
            let _ = self.changed.try_send(());
        }
        outcome.map(drop)
    }

    /// Does what can wait until a new generation is in force.
    pub fn tidy(&mut self, compiler: &Compiler) -> Result<()> {
        if self.listed != Some(self.maps.generation()) {
            let listing = compiler.listing();
            self.causes = Causes::of(&listing);
            let saved = store::save_policy_rules(&listing);
            self.maps.delete_other_generations();
            self.denials.keep_counts(|ruling| self.causes.has(ruling))?;
            heap::trim();
            self.listed = Some(saved.map(|()| listing.generation)?);
        }
        Ok(())
    }

    pub fn log_audit(&mut self) -> Result<()> {
        self.audit.write_news(&self.denials, &self.causes)
    }
}
