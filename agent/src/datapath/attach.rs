//! Keeps the programs attached to the links.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::{
    maps::{MapData, ProgramArray},
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        links::{FdLink, PinnedLink},
        loaded_programs,
        tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
    },
    util::KernelVersion,
};
use podlane_abi::{CalledProgram, Hook, Side};
pub use podlane_messages::report::Mechanism;

use super::{HeldPins, PINS, Programs, maps, sys};
use crate::host::{Host, Link};

/// Where podlane's classic filters sit: ahead of all others, under a handle that spells "pl".
const PRIORITY: u16 = 1;
const HANDLE: TcHandle = TcHandle::new(0, 0x706c);

pub struct Attacher {
    pub mechanism: Mechanism,
    /// Each hook's program, and its id.
    programs: BTreeMap<Hook, (SchedClassifier, u32)>,
    /// The programs that the attached ones call, by their places, until the first link is attached to.
    pending_calls: Option<BTreeMap<u32, SchedClassifier>>,
    /// The hook whose program each link has at ingress (true) and at egress.
    attached: BTreeMap<(u32, bool), Hook>,
    /// Where somebody else's program or filter runs before podlane's, with the link's name.
    overtaken: BTreeMap<(u32, bool), String>,
    /// The TCX links, which would be detached if their pins were all that held them.
    pub held: HeldPins,
}

impl Attacher {
    pub fn new(Programs { attached, called }: Programs) -> Result<Self> {
        let has_tcx = KernelVersion::current()? >= KernelVersion::new(6, 6, 0);
        let with_id = |(hook, program): (Hook, SchedClassifier)| {
            let id = program.info()?.id();
            Ok((hook, (program, id)))
        };
        Ok(Self {
            mechanism: if has_tcx { Mechanism::Tcx } else { Mechanism::ClassicTc },
            programs: attached.into_iter().map(with_id).collect::<Result<_>>()?,
            pending_calls: Some(called),
            attached: BTreeMap::new(),
            overtaken: BTreeMap::new(),
            held: HeldPins::default(),
        })
    }

    /// Attaches the programs of `hooks` to a link, each in one step in place of an earlier one.
    pub async fn ensure(&mut self, host: &Host, link: &Link, hooks: &[Hook]) -> Result<()> {
        // The previous release's programs may call these too, so they wait until the maps are filled.
        if let Some(called) = &self.pending_calls {
            install_called(called).context("cannot put the pipelines in place")?;
            self.pending_calls = None;
        }
        let mut has_clsact = false;
        for &hook in hooks {
            let (program, id) = self.programs.get_mut(&hook).context("a hook has no program")?;
            let place = (link.index, is_ingress(hook));
            let (position, replaces) = match self.mechanism {
                Mechanism::Tcx => (tcx_position(place, *id)?, false),
                Mechanism::ClassicTc => {
                    let filters = host.filters(link, is_ingress(hook)).await?;
                    let replaces = filters.iter().any(|filter| filter.handle == u32::from(HANDLE));
                    (filters.iter().position(|filter| filter.program == Some(*id)), replaces)
                }
            };
            let outcome = match self.mechanism {
                _ if position.is_some() => Ok(()),
                Mechanism::Tcx => attach_tcx(program, link, hook),
                Mechanism::ClassicTc => {
                    if !std::mem::replace(&mut has_clsact, true) {
                        ensure_clsact(host, link).await?;
                    }
                    attach_classic(program, link, hook, replaces)
                }
            };
            outcome.with_context(|| {
                format!("cannot attach the {} program to {}", hook.name(), link.name)
            })?;
            if self.mechanism == Mechanism::Tcx
                && (position.is_none() || !self.attached.contains_key(&place))
            {
                self.held.hold(pin(link.index, hook))?;
            }
            self.attached.insert(place, hook);
            if position > Some(0) {
                self.overtaken.insert(place, link.name.clone());
            } else {
                self.overtaken.remove(&place);
            }
        }
        Ok(())
    }

    /// Whether all TCX links are as they were last seen. Unlike classic filters, they change without
    /// a netlink event.
    pub fn is_intact(&self) -> bool {
        let is_as_seen = |(&place, hook): (&(u32, bool), &Hook)| {
            let position = tcx_position(place, self.programs[hook].1).ok().flatten();
            position.is_some_and(|position| (position > 0) == self.overtaken.contains_key(&place))
        };
        self.mechanism == Mechanism::ClassicTc || self.attached.iter().all(is_as_seen)
    }

    /// The links on which somebody else's program runs first. It is left there, since it may be
    /// harmless, and two programs that insist on the first place would swap for ever.
    pub fn overtaken_links(&self) -> BTreeSet<&str> {
        self.overtaken.values().map(String::as_str).collect()
    }

    /// Drops the pins of links that no longer exist.
    pub fn prune(&mut self, exists: impl Fn(u32) -> bool) -> Result<()> {
        self.attached.retain(|&(ifindex, _), _| exists(ifindex));
        self.overtaken.retain(|&(ifindex, _), _| exists(ifindex));
        for pin in fs::read_dir(links()).into_iter().flatten() {
            let pin = pin?;
            let ifindex =
                pin.file_name().to_str().and_then(|name| name.split('-').next()?.parse().ok());
            if ifindex.is_some_and(|ifindex| !exists(ifindex)) {
                self.held.let_go(&pin.path());
                fs::remove_file(pin.path())?;
            }
        }
        Ok(())
    }
}

/// Makes these the programs to which the attached ones hand their packets.
fn install_called(programs: &BTreeMap<u32, SchedClassifier>) -> Result<()> {
    let mut array: ProgramArray<MapData> = maps::open(maps::TAIL_CALLS)?;
    for CalledProgram { place, .. } in CalledProgram::ALL {
        match programs.get(&place) {
            Some(program) => array.set(place, program.fd()?, 0)?,
            // This fails if the place is empty already.
            None => drop(array.clear_index(&place)),
        }
    }
    Ok(())
}

/// The names of the links that lack a program of podlane's in some direction.
pub async fn unattached(host: &Host, links: &[&Link]) -> Result<BTreeSet<String>> {
    let ours = loaded_programs().flatten().filter(|info| info.name().starts_with(b"podlane_"));
    let ours: Vec<_> = ours.map(|info| info.id()).collect();
    let mut names = BTreeSet::new();
    for (link, is_ingress) in links.iter().flat_map(|link| [(link, true), (link, false)]) {
        let on_tcx = sys::tcx_programs(link.index, is_ingress).unwrap_or_default();
        if !on_tcx.iter().any(|id| ours.contains(id))
            && !matches!(host.filter_program(link, is_ingress, HANDLE.into()).await, Ok(Some(_)))
        {
            names.insert(link.name.clone());
        }
    }
    Ok(names)
}

/// Takes podlane's programs off every link, and unpins them and their maps.
pub async fn detach_all(host: &Host, links: impl Iterator<Item = &Link>) -> Result<()> {
    for link in links {
        for hook in [Hook::FROM_ENI, Hook::TO_ENI] {
            if host.filter_program(link, is_ingress(hook), HANDLE.into()).await?.is_some() {
                detach_filter(link, is_ingress(hook), HANDLE.into())?;
            }
        }
    }
    if Path::new(PINS).exists() {
        fs::remove_dir_all(PINS).with_context(|| format!("cannot remove {PINS}"))?;
    }
    Ok(())
}

/// Deletes a classic filter of the first priority.
pub fn detach_filter(link: &Link, is_ingress: bool, handle: u32) -> Result<()> {
    let direction = if is_ingress { TcAttachType::Ingress } else { TcAttachType::Egress };
    let filter =
        SchedClassifierLink::attached(&link.name, direction, PRIORITY, handle.into(), None)?;
    Ok(aya::programs::Link::detach(filter)?)
}

/// Links are pinned outside the layout's folder, since one release hands them on to the next.
fn links() -> PathBuf {
    Path::new(PINS).join("links")
}

/// How many programs run before this one on a link, if it is attached there.
fn tcx_position((ifindex, is_ingress): (u32, bool), program: u32) -> Result<Option<usize>> {
    Ok(sys::tcx_programs(ifindex, is_ingress)?.iter().position(|&id| id == program))
}

fn is_ingress(hook: Hook) -> bool {
    hook.side() != Side::STACK
}

fn direction(hook: Hook) -> TcAttachType {
    if is_ingress(hook) { TcAttachType::Ingress } else { TcAttachType::Egress }
}

fn pin(ifindex: u32, hook: Hook) -> PathBuf {
    // A link can turn out to be an ENI's, or stop being one. Its program is then replaced in place.
    let place = match hook {
        Hook::FROM_LINK => Hook::FROM_ENI,
        Hook::TO_LINK => Hook::TO_ENI,
        other => other,
    };
    links().join(format!("{ifindex}-{}", place.name()))
}

fn attach_tcx(program: &mut SchedClassifier, link: &Link, hook: Hook) -> Result<()> {
    let pin = pin(link.index, hook);
    if let Ok(pinned) = PinnedLink::from_pin(&pin) {
        // This fails if somebody has detached the link, and then it is made anew.
        if let Ok(id) = program.attach_to_link(FdLink::from(pinned).try_into()?) {
            // Only the descriptor closes. The pin holds the link.
            return Ok(program.take_link(id).map(drop)?);
        }
        fs::remove_file(&pin)?;
    }
    fs::create_dir_all(links())?;
    let id = program.attach_with_options(
        &link.name,
        direction(hook),
        TcAttachOptions::TcxOrder(LinkOrder::first()),
    )?;
    FdLink::try_from(program.take_link(id)?)?.pin(pin)?;
    Ok(())
}

/// An `ingress` qdisc takes the place of `clsact`, and would run the egress program at ingress.
async fn ensure_clsact(host: &Host, link: &Link) -> Result<()> {
    let Err(error) = tc::qdisc_add_clsact(&link.name) else { return Ok(()) };
    let kinds = host.qdisc_kinds(link).await?;
    anyhow::ensure!(
        !kinds.iter().any(|kind| kind == "ingress"),
        "{} has an `ingress` qdisc, and before Linux 6.6 podlane needs `clsact` in its place: \
         delete the qdisc, or restart the pod that the link belongs to",
        link.name
    );
    if kinds.iter().any(|kind| kind == "clsact") {
        return Ok(());
    }
    Err(error).with_context(|| format!("cannot add a clsact qdisc to {}", link.name))
}

fn attach_classic(
    program: &mut SchedClassifier,
    link: &Link,
    hook: Hook,
    replaces: bool,
) -> Result<()> {
    let id = if replaces {
        program.attach_to_link(SchedClassifierLink::attached(
            &link.name,
            direction(hook),
            PRIORITY,
            HANDLE,
            None,
        )?)?
    } else {
        let options = NlOptions { priority: PRIORITY, handle: HANDLE, classid: None };
        program.attach_with_options(
            &link.name,
            direction(hook),
            TcAttachOptions::Netlink(options),
        )?
    };
    // Dropping the link would remove the filter.
    std::mem::forget(program.take_link(id)?);
    Ok(())
}
