//! Puts what the compiler decides into the maps, and keeps the words for it in a file.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use podlane_policy::{Cause, Compiler};
use tokio::sync::mpsc;
use tracing::warn;

use super::{
    Causes,
    denial_reports::{DenialReports, Recipients},
};
use crate::{
    clock,
    datapath::{Denials, DnsMaps, PolicyMaps},
    heap,
    host::nat::OwnNodeGuard,
    store::{self, RemoteCauseFile},
};

pub struct Writer {
    pub maps: PolicyMaps,
    pub dns: DnsMaps,
    own_node: OwnNodeGuard,
    denials: Denials,
    causes: Causes,
    remote_causes: RemoteCauseFile,
    /// Those that are in the maps, and not yet in that file.
    new_causes: Vec<Cause>,
    /// The second in which the counts were last thinned out.
    thinned_at: u32,
    closed_remote_ends: BTreeSet<Option<String>>,
    reports: DenialReports,
    /// The generation that the file describes, once this agent has written it.
    listed: Option<u32>,
    changed: mpsc::Sender<()>,
}

impl Writer {
    /// `changed` is told whenever open connections must be judged again.
    pub fn open(compiler: &mut Compiler, changed: mpsc::Sender<()>) -> Result<Self> {
        let (maps, dns) = (PolicyMaps::open()?, DnsMaps::open()?);
        compiler.facts.name_key = dns.key();
        compiler.start_over(maps.generation());
        Ok(Self {
            maps,
            dns,
            own_node: OwnNodeGuard::default(),
            denials: Denials::open()?,
            causes: Causes::default(),
            remote_causes: RemoteCauseFile::default(),
            new_causes: Vec::new(),
            thinned_at: 0,
            closed_remote_ends: BTreeSet::new(),
            reports: DenialReports::default(),
            listed: None,
            changed,
        })
    }

    /// `node` has the node's primary address of each family.
    pub fn write(
        &mut self,
        compiler: &mut Compiler,
        is_audit: bool,
        node: &[IpAddr],
    ) -> Result<()> {
        let mut update = compiler.update();
        self.new_causes.append(&mut update.remote_causes);
        let outcome = self.maps.write(update, is_audit);
        if outcome.is_err() {
            compiler.start_over(self.maps.generation());
            self.new_causes.clear();
        }
        if !matches!(outcome, Ok(false)) {
            // A full channel means that the agent has yet to hear of the last change.
            let _ = self.changed.try_send(());
        }
        outcome?;
        self.own_node.set(compiler.own_node_denials(if is_audit { &[] } else { node }))
    }

    /// Does what can wait until a new generation is in force.
    pub fn tidy(&mut self, compiler: &Compiler) -> Result<()> {
        let new = std::mem::take(&mut self.new_causes);
        let named = self.remote_causes.keep_up(new, || compiler.remote_causes());
        if !matches!(named, Ok(false)) {
            self.causes.forget_remote();
        }
        if self.listed != Some(self.maps.generation()) {
            let listing = compiler.listing();
            self.causes = Causes::of(&listing);
            let saved = store::save_policy_rules(&listing);
            self.maps.delete_other_generations();
            self.denials.keep_counts(|ruling| {
                self.causes.is_local(ruling) || self.remote_causes.has(ruling)
            })?;
            heap::trim();
            self.listed = Some(saved.map(|()| listing.generation)?);
        }
        let now = clock::second();
        if self.maps.generation() != 0 && std::mem::replace(&mut self.thinned_at, now) != now {
            self.denials.make_room(|ruling| self.causes.is_local(ruling))?;
        }
        self.log_closed_remote_ends(compiler);
        named.map(drop)
    }

    fn log_closed_remote_ends(&mut self, compiler: &Compiler) {
        let closed = compiler.closed_remote_ends().into_iter().map(|it| it.map(str::to_owned));
        let closed: BTreeSet<_> = closed.collect();
        for namespace in closed.difference(&self.closed_remote_ends) {
            warn!(
                policies = namespace.as_deref().unwrap_or("cluster-wide"),
                "the rules of some pods on other nodes do not fit, so this node takes those pods to allow nothing"
            );
        }
        self.closed_remote_ends = closed;
    }

    pub fn report_denials(&mut self, recipients: &Recipients<'_>) -> Result<()> {
        self.reports.tell_news(&self.denials, &self.causes, recipients)
    }
}
