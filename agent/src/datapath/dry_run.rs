//! Asks the real programs what they would do with the first packet of a connection.
//!
//! It loads a copy of them, which is attached nowhere and is given packets by the kernel's test-run. The
//! copy reads the node's maps, and has its own of every map that programs write. So nothing is sent, and
//! the node records nothing.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::IpAddr,
};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf,
    maps::{Array, ArrayOfMaps, Map, MapData, ProgramArray},
    programs::{TestRun, TestRunOptions},
};
use etherparse::PacketBuilder;
use podlane_abi::{
    CURRENT_TABLE, CalledProgram, DenialCause, Hook, IpFamily, Lookup, LookupKey, NameFinding,
    REDIRECTED, protocol,
    wide::{Affinity, ClientKey, Denial, Flow, FlowKey, TraceEvent, Tuple},
};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::{
    TraceRing, TraceSwitch,
    denials::finding_in,
    maps::{self, Contents, MapSpec, Scalars},
    objects,
    table::Table,
};

/// The size of the copy's own tables. They are emptied after each packet.
const ENTRIES: u32 = 1024;
const TC_ACT_SHOT: u32 = 2;
const TC_ACT_REDIRECT: u32 = 7;

/// A TCP SYN or a UDP datagram at one of a link's hooks.
#[derive(Clone, Copy)]
pub struct Probe {
    pub hook: Hook,
    pub link: u32,
    /// The link by which it reached the node, or 0 if it is the node's own.
    pub ingress_link: u32,
    /// Another program has redirected it to this link.
    pub is_redirected: bool,
    /// What the program where it has entered the node has stored of its connection.
    pub stored: Stored,
    pub tuple: Tuple,
    pub protocol: u8,
}

/// The entry of a connection's first direction in the flow table, if it has one.
pub type Stored = Option<(FlowKey, Flow)>;

/// What a program has done with a [`Probe`].
#[derive(Clone, Copy)]
pub struct Handling {
    /// Absent if the packet was none of the program's business.
    pub event: Option<TraceEvent>,
    /// The rule that denies the connection, or would outside an audit.
    pub denial: Option<(DenialCause, NameFinding)>,
    pub is_dropped: bool,
    pub is_redirected: bool,
    pub stored: Stored,
}

pub struct DryRun {
    copies: BTreeMap<IpFamily, ProgramsCopy>,
    /// The one look-up that the programs are to find.
    pub lookup: Option<(LookupKey, Lookup)>,
}

impl DryRun {
    /// Keeps the calling thread on its CPU, where one program leaves a note for the next.
    pub fn new() -> Result<Self> {
        let mut cpu = CpuSet::new();
        cpu.set(sched_getcpu());
        sched_setaffinity(None, &cpu).context("cannot stay on one CPU")?;
        Ok(Self { copies: BTreeMap::new(), lookup: None })
    }

    /// `earlier` is the same packet at the hook by which it has entered the stack.
    pub fn run(&mut self, earlier: Option<Probe>, probe: Probe) -> Result<Handling> {
        let family = IpFamily::of(probe.tuple.src);
        let copy = match self.copies.entry(family) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(ProgramsCopy::load(family)?),
        };
        copy.lookups.take_all()?;
        self.lookup.map(|(key, lookup)| copy.lookups.put(key, lookup)).transpose()?;
        earlier.map(|earlier| copy.run(earlier)).transpose()?;
        copy.run(probe)
    }
}

/// One family's programs, and those of their own maps that are read or emptied.
struct ProgramsCopy {
    family: IpFamily,
    object: Ebpf,
    trace: TraceRing,
    flows: Table<FlowKey, Flow>,
    affinity: Table<ClientKey, Affinity>,
    denials: Table<FlowKey, Denial>,
    lookups: Table<LookupKey, Lookup>,
    scalars: Array<MapData, u32>,
    nodes_scalars: Scalars,
    /// A program can be loaded only while its maps are open.
    _open: (ArrayOfMaps<MapData, MapData>, ProgramArray<MapData>, TraceSwitch),
}

impl ProgramsCopy {
    fn load(family: IpFamily) -> Result<Self> {
        anyhow::ensure!(maps::families().contains(&family), "the node does not carry {family}");
        let mut loader = objects::loader();
        let is_read = |map: &&MapSpec| {
            map.contents == Contents::Input && ![maps::TRACE_FILTER, maps::TAIL_CALLS].contains(map)
        };
        for &map in maps::ALL.iter().filter(is_read) {
            // aya would make a map that is not pinned.
            maps::open_pin(&maps::pin_of(map, family))?;
            loader.map_pin_path(map.name, maps::pin_of(map, family));
        }
        loader
            .map_max_entries(maps::FLOWS.name, ENTRIES)
            .map_max_entries(maps::LOOKUPS.name, 1)
            .map_max_entries(maps::AFFINITY.name, ENTRIES);
        let mut object = loader.load(objects::bytes_of(family)).context("cannot create maps")?;
        let tagger =
            objects::verified(&mut object, CalledProgram::VLAN_TAG.name)?.fd()?.try_clone()?;
        let mut take = |map: MapSpec| object.take_map(map.name).context("the object lacks a map");

        let mut called: ProgramArray<MapData> = take(maps::TAIL_CALLS)?.try_into()?;
        called.set(CalledProgram::VLAN_TAG.place, &tagger, 0)?;
        let mut tables: ArrayOfMaps<MapData, MapData> = take(maps::FLOW_TABLES)?.try_into()?;
        let Map::HashMap(flows) = take(maps::FLOWS)? else { bail!("the object has no flow table") };
        tables.set(CURRENT_TABLE, &flows, 0)?;
        let mut trace_switch = TraceSwitch::of(family, take(maps::TRACE_FILTER)?)?;
        trace_switch.set(&[], u32::MAX)?;
        Ok(Self {
            family,
            trace: TraceRing::of(family, take(maps::TRACE)?)?,
            flows: Table::of_hashes(vec![(family, Map::HashMap(flows))])?,
            affinity: Table::of_hashes(vec![(family, take(maps::AFFINITY)?)])?,
            denials: Table::of_hashes(vec![(family, take(maps::DENIALS)?)])?,
            lookups: Table::of_hashes(vec![(family, take(maps::LOOKUPS)?)])?,
            scalars: take(maps::SCALARS)?.try_into()?,
            nodes_scalars: Scalars::open()?,
            _open: (tables, called, trace_switch),
            object,
        })
    }

    fn run(&mut self, probe: Probe) -> Result<Handling> {
        // The places of these fields in `struct __sk_buff`.
        const INGRESS_IFINDEX: usize = 36;
        const IFINDEX: usize = 40;
        const FIRST_CONTROL_WORD: usize = 48;
        const SECOND_CONTROL_WORD: usize = 52;
        let mut context = [0; 192];
        for (at, value) in [
            (INGRESS_IFINDEX, probe.ingress_link),
            (IFINDEX, probe.link),
            (FIRST_CONTROL_WORD, probe.hook.0.into()),
            (SECOND_CONTROL_WORD, if probe.is_redirected { REDIRECTED } else { 0 }),
        ] {
            context[at..at + 4].copy_from_slice(&value.to_ne_bytes());
        }
        let frame = frame(&probe)?;
        let options = TestRunOptions {
            data_in: Some(&frame),
            ctx_in: Some(&context),
            ..TestRunOptions::new()
        };
        let program =
            objects::verified(&mut self.object, CalledProgram::pipeline(self.family).name)?;
        // The leases among them last only seconds.
        for place in 0..self.scalars.len() {
            self.scalars.set(place, self.nodes_scalars.get(place)?, 0)?;
        }
        if let Some((key, flow)) = probe.stored {
            let (twin_key, twin) = flow.twin(&key);
            self.flows.put(twin_key, twin)?;
            self.flows.put(key, flow)?;
        }
        let action = program.test_run(options).context("cannot run the program")?.return_value;
        let stored = self.flows.take_all()?.into_iter().find(|(_, flow)| !flow.is_reply());
        self.affinity.take_all()?;
        Ok(Handling {
            event: self.trace.take(),
            denial: self
                .denials
                .take_all()?
                .pop_first()
                .map(|(key, it)| (it.cause, finding_in(&key))),
            is_dropped: action == TC_ACT_SHOT,
            is_redirected: action == TC_ACT_REDIRECT,
            stored,
        })
    }
}

fn frame(&Probe { tuple, protocol, .. }: &Probe) -> Result<Vec<u8>> {
    const TTL: u8 = 64;
    let ethernet = PacketBuilder::ethernet2([2; 6], [0; 6]);
    let ip = match (tuple.src, tuple.dst) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => ethernet.ipv4(src.octets(), dst.octets(), TTL),
        (IpAddr::V6(src), IpAddr::V6(dst)) => ethernet.ipv6(src.octets(), dst.octets(), TTL),
        (src, dst) => bail!("{src} and {dst} are of different IP families"),
    };
    let mut frame = Vec::new();
    if protocol == protocol::TCP {
        ip.tcp(tuple.src_port, tuple.dst_port, 0, u16::MAX).syn().write(&mut frame, &[])?;
    } else {
        ip.udp(tuple.src_port, tuple.dst_port).write(&mut frame, &[])?;
    }
    Ok(frame)
}
