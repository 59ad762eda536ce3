//! A node that is nothing but the programs and their maps.

mod addresses;

use std::fs::{self, File};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use aya::maps::lpm_trie::Key;
use aya::maps::{
    Array, ArrayOfMaps, HashMap, IterableMap, LpmTrie, Map, MapData, MapError, PerCpuArray,
    ProgramArray,
};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use aya::util::nr_cpus;
use aya::{Ebpf, EbpfLoader, Pod};
use podlane_abi::wide::{Config, Eni, Flow, FlowKey, StoredAs};
use podlane_abi::{
    Admissions, CURRENT_TABLE, CalledProgram, DropReason, Holder, Hook, Local, NO_ENI,
    PolicySwitch, REDIRECTED, Range, State, Usage, maps::scalar,
};
use podlane_tests::{Run, shipped_object, tools};
use rustix::thread::{
    CpuSet, LinkNameSpaceType, move_into_link_name_space, sched_getcpu, sched_setaffinity,
};

use podlane_tests::packet::{End, Kind, MACS, Packet, ends};

pub use self::addresses::*;
use crate::{Addr, FAMILY};

pub const PORTS: RangeInclusive<u16> = 40_000..=49_999;
pub const ENTRIES: u32 = 512;
/// More than most test machines have CPUs, so that some queues stay empty.
pub const QUEUES: u32 = 4;
/// Seconds by [`State`], all different. A test that wants the last two timeouts sets them.
pub const TIMEOUTS: [u32; 8] = [120, 432_000, 3600, 10, 35, 185, 0, 0];

/// A hook and a link. The pods' links are 11 and 12, like their addresses, and the ENIs' 20 and 21.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct At(pub Hook, pub u32);

pub const FROM_A: At = At(Hook::FROM_POD, 11);
pub const FROM_B: At = At(Hook::FROM_POD, 12);
pub const TO_A: At = At(Hook::TO_POD, 11);
pub const FROM_ENI: At = At(Hook::FROM_ENI, 20);
pub const TO_ENI: At = At(Hook::TO_ENI, 20);
pub const TO_SECOND_ENI: At = At(Hook::TO_ENI, 21);
pub const LOOPBACK: At = At(Hook::LOOPBACK, 1);

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// Redirected straight into a pod.
    Into(IpAddr),
    /// Redirected out of a link. Test-run does not tell which; the `datapath` suite does.
    Out,
    /// It goes on its way: to the stack at an ingress hook, and out at an egress hook.
    Passed,
    /// The stack receives it on `lo`.
    Injected,
    /// Counted as dropped, and left to the stack, which sends the error.
    Refused(DropReason),
    Dropped(DropReason),
    /// It gives way to a copy of itself, which the link receives afresh.
    Replayed,
}

pub struct Outcome {
    pub fate: Fate,
    pub frame: Vec<u8>,
    /// The fields with which the next program gets the packet.
    pub skb: Skb,
}

/// The fields of the socket buffer that a test may set.
#[derive(Clone, Copy, Default)]
pub struct Skb {
    pub mark: u32,
    pub gso_size: u32,
    /// The link by which the stack received it, or 0 if it is the node's own.
    pub came_by: u32,
    /// `cb[1]`, by which a program says that it has redirected the packet.
    pub control_word: u32,
}

struct Loaded {
    object: Ebpf,
    netns: File,
    drops: Vec<u64>,
}

/// The verifier takes a while, so the tests take turns with one copy of the programs.
static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(|| Mutex::new(load().unwrap()));

const PIPELINE: CalledProgram = match FAMILY {
    podlane_tests::Family::V4 => CalledProgram::IPV4_PIPELINE,
    podlane_tests::Family::V6 => CalledProgram::IPV6_PIPELINE,
};

const CALLED: [CalledProgram; 3] = [PIPELINE, CalledProgram::DNS, CalledProgram::VLAN_TAG];

/// IPv4's object has the attached programs. IPv6's pipeline is run without them.
fn program_name(hook: Hook) -> String {
    if FAMILY == podlane_tests::Family::V4 {
        format!("podlane_{}", hook.name().replace('-', "_"))
    } else {
        PIPELINE.name.to_owned()
    }
}

pub fn program_names() -> impl Iterator<Item = String> {
    let attached = Hook::ALL.iter().copied().map(program_name).filter(|name| name != PIPELINE.name);
    attached.chain(CALLED.map(|it| it.name.to_owned()))
}

pub fn object_bytes() -> anyhow::Result<Vec<u8>> {
    shipped_object(FAMILY)
}

fn load() -> anyhow::Result<Loaded> {
    let mut loader = EbpfLoader::new();
    let sized = ["FLOWS", "FRONTENDS", "BACKENDS", "MEMBERS", "AFFINITY", "ADMITTED_BATCHES"];
    for name in sized {
        loader.map_max_entries(name, ENTRIES);
    }
    loader.map_max_entries("DNS_WORKSPACES", nr_cpus().map_err(|(_, error)| error)?.try_into()?);
    let mut object = loader.btf(None).load(&object_bytes()?)?;
    for name in program_names() {
        let program: &mut SchedClassifier = object.program_mut(&name).unwrap().try_into()?;
        program.load()?;
    }
    for CalledProgram { name, place } in CALLED {
        let program = object.program(name).unwrap().fd()?.try_clone()?;
        let mut called: ProgramArray<_> = object.map_mut("TAIL_CALLS").unwrap().try_into()?;
        called.set(place, &program, 0)?;
    }
    let mut slots: ArrayOfMaps<_, MapData> = object.take_map("FLOW_TABLES").unwrap().try_into()?;
    let flows: HashMap<_, Stored<FlowKey>, Stored<Flow>> =
        object.map("FLOWS").unwrap().try_into()?;
    slots.set(CURRENT_TABLE, flows.map(), 0)?;
    // The kernel empties an array of maps only when the array itself goes, and the programs hold it.
    drop(slots);

    #[allow(unsafe_code)]
    // SAFETY: only the network namespace is unshared, and not the table of descriptors.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }?;
    Command::new(tools::find("ip")?).args(["-batch", "-"]).feed(&format!(
        "link add name pod-a index 11 type veth peer name pod-b index 12\n\
         link add name eni0 index 20 type veth peer name eni1 index 21\n\
         link set lo up\n\
         link set pod-a up\n\
         link set pod-b up\n\
         link set eni0 up\n\
         link set eni1 up\n\
         address add {NODE} dev lo\n\
         route add {A} dev pod-a\n\
         route add {B} dev pod-b\n\
         route add default via {ROUTER} dev eni0 onlink\n"
    ))?;
    fs::write(
        FAMILY.pick("/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding"),
        "1",
    )?;
    Ok(Loaded {
        object,
        netns: File::open("/proc/thread-self/ns/net")?,
        drops: vec![0; DropReason::ALL.len()],
    })
}

/// It has two pods on two ENIs, in the VPC 10.0.0.0/16. The test's thread is in its namespace.
pub struct Node(MutexGuard<'static, Loaded>);

impl Node {
    pub fn new() -> Self {
        let mut node = Self(LOADED.lock().unwrap_or_else(PoisonError::into_inner));
        move_into_link_name_space(node.0.netns.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        // Each CPU has its own notes of the packets that have entered the stack.
        let mut cpu = CpuSet::new();
        cpu.set(sched_getcpu());
        sched_setaffinity(None, &cpu).unwrap();
        node.reset();
        node
    }

    pub fn reset(&mut self) {
        let of_flows = ["FLOWS", "DATAGRAMS", "PORT_NOTES", "ACCOUNTS", "LOCALS", "EXCHANGES"];
        let of_services =
            ["HOST_PORTS", "FRONTENDS", "BACKENDS", "MEMBERS", "AFFINITY", "UNTRACKED_PORTS"];
        of_flows.into_iter().chain(of_services).for_each(|name| self.clear(name));
        self.clear("ADMITTED_BATCHES");
        let usage =
            Usage { capacity: (ENTRIES / 2).cast_signed(), queues: QUEUES, ..Usage::default() };
        self.map::<Array<_, Admissions<Addr>>>("ADMISSIONS")
            .set(0, Admissions::new(usage), 0)
            .unwrap();
        self.store("POLICY", 0, PolicySwitch::default());
        (0..=scalar::HAS_NETWORKS).for_each(|place| self.store("SCALARS", place, 0_u32));
        self.configure(|config| {
            let (first_port, last_port) = PORTS.into_inner();
            let (node, timeouts) = (NODE, TIMEOUTS);
            *config = Config {
                node,
                timeouts,
                first_port,
                last_port,
                fast_path: 1,
                keeps_ports: 0,
                services_known: 1,
                ..*config
            };
        });
        for (index, ifindex) in [(0, 20), (1, 21)] {
            self.store("ENIS", index, Eni { ifindex, gateway: ROUTER });
        }
        self.give(NODE, Holder::NODE, 0);
        self.give(A, Holder::POD, 0);
        self.give(B, Holder::POD, 1);
        self.range("10.0.0.0/16", 9001, false);
        self.range("203.0.113.0/24", 1500, true);
        self.trie("PROXIED", 16, SERVICE, 1_u8);
    }

    /// With 0, the node has no trunk, and so no pod's security groups are strict.
    pub fn set_trunk(&mut self, link: u32) {
        self.store("SCALARS", scalar::TRUNK, link);
    }

    /// Runs `action` while the array of tail calls lacks a program.
    pub fn without<T>(&mut self, called: CalledProgram, action: impl FnOnce(&mut Self) -> T) -> T {
        let program =
            self.0.object.program(called.name).unwrap().fd().unwrap().try_clone().unwrap();
        self.map::<ProgramArray<_>>("TAIL_CALLS").clear_index(&called.place).unwrap();
        let outcome = action(self);
        self.map::<ProgramArray<_>>("TAIL_CALLS").set(called.place, &program, 0).unwrap();
        outcome
    }

    pub fn map<'a, T: TryFrom<&'a mut Map, Error = MapError>>(&'a mut self, name: &str) -> T {
        self.0.object.map_mut(name).unwrap().try_into().unwrap()
    }

    /// Empties a hash table.
    pub fn clear(&mut self, name: &str) {
        type Clear = fn(&mut Node, &str);
        fn clear<K: Pod, V: Pod>(node: &mut Node, name: &str) {
            let mut map: HashMap<_, K, V> = node.map(name);
            for key in map.keys().map(Result::unwrap).collect::<Vec<_>>() {
                map.remove(&key).unwrap();
            }
        }
        use podlane_abi as abi;
        let typed: Clear = match name {
            "FLOWS" => clear::<abi::FlowKey<Addr>, abi::Flow<Addr>>,
            "DATAGRAMS" => clear::<abi::DatagramKey<Addr>, abi::Datagram<Addr>>,
            "PORT_NOTES" | "EXCHANGES" => clear::<abi::FlowKey<Addr>, u32>,
            "ACCOUNTS" => clear::<abi::Account, i32>,
            "ADMITTED_BATCHES" => clear::<abi::BatchKey, abi::Batch<Addr>>,
            "LOCALS" => clear::<Addr, Local>,
            "HOST_PORTS" => clear::<abi::FrontendKey<Addr>, abi::Backend<Addr>>,
            "UNTRACKED_PORTS" => clear::<abi::FrontendKey<Addr>, u8>,
            "FRONTENDS" => clear::<abi::FrontendKey<Addr>, abi::Frontend>,
            "BACKENDS" => clear::<abi::SlotKey, abi::Backend<Addr>>,
            "MEMBERS" => clear::<abi::MemberKey<Addr>, u8>,
            "AFFINITY" => clear::<abi::ClientKey<Addr>, abi::Affinity<Addr>>,
            "SUBJECTS" => clear::<abi::SubjectKey, abi::Subject<Addr>>,
            "DENIALS" => clear::<abi::FlowKey<Addr>, abi::Denial<Addr>>,
            "DENIAL_COUNTS" => clear::<abi::DenialCause, u64>,
            "LOOKUPS" => clear::<abi::LookupKey, abi::Lookup>,
            "DNS_CLIENTS" => clear::<u32, abi::DnsClient>,
            "DNS_STREAMS" => clear::<u32, abi::DnsStreams>,
            "DNS_CHUNKS" => clear::<abi::ChunkKey, abi::Chunk>,
            other => panic!("the types of {other} are not listed"),
        };
        typed(self, name);
    }

    pub fn store<V: Wide>(&mut self, array: &str, index: u32, value: V) {
        self.map::<Array<_, Stored<V>>>(array).set(index, narrow(value), 0).unwrap();
    }

    pub fn insert<K: Wide, V: Wide>(&mut self, hash: &str, key: K, value: V) {
        self.map::<HashMap<_, Stored<K>, Stored<V>>>(hash)
            .insert(narrow(key), narrow(value), 0)
            .unwrap();
    }

    /// `bits` is the length that the prefix would have with an IPv4 address at its end.
    pub fn trie<K: Wide, V: Wide>(&mut self, name: &str, bits: u32, key: K, value: V) {
        self.edit_trie(name, (key, bits + FAMILY.pick(0, 96)), Some(value));
    }

    /// A key of the other family is left out.
    pub fn edit_trie<K: Wide, V: Wide>(
        &mut self,
        name: &str,
        (key, bits): (K, u32),
        value: Option<V>,
    ) {
        let Some(key) = key.narrow().map(|key| Key::new(bits, key)) else { return };
        let mut trie: LpmTrie<_, Stored<K>, Stored<V>> = self.map(name);
        match value {
            Some(value) => trie.insert(&key, narrow(value), 0).unwrap(),
            None => trie.remove(&key).unwrap(),
        }
    }

    /// Changes the options, and starts a new epoch, which it returns.
    pub fn configure(&mut self, change: impl FnOnce(&mut Config)) -> u32 {
        let stored = self.map::<Array<_, Stored<Config>>>("CONFIG").get(&0, 0).unwrap();
        let mut config = <Config as StoredAs<Addr>>::widen(stored);
        change(&mut config);
        config.epoch += 1;
        self.store("CONFIG", 0, config);
        config.epoch
    }

    pub fn range(&mut self, range: &str, mtu: u16, snat: bool) {
        let range = FAMILY.twin_range(range);
        let key = (range.addr(), range.prefix_len().into());
        self.edit_trie("RANGES", key, Some(Range { mtu, snat: snat.into() }));
        self.configure(|_| ());
    }

    /// Gives an address to a new holder.
    pub fn give(&mut self, address: IpAddr, holder: Holder, eni: u8) {
        let (since, last) = (self.configure(|_| ()), last_byte(address));
        let pod = Local {
            macs: [[2, 0, 0, 0, 0, last], [2; 6]],
            ifindex: last.into(),
            since,
            mtu: 9001,
            eni,
            holder,
        };
        let local =
            if pod.is_pod() { pod } else { Local { since, eni, holder, ..Local::default() } };
        self.insert("LOCALS", address, local);
    }

    pub fn vacate(&mut self, address: IpAddr) {
        self.give(address, Holder::VACANT, NO_ENI);
    }

    pub fn flows(&mut self) -> Vec<(FlowKey, Flow)> {
        let table: HashMap<_, Stored<FlowKey>, Stored<Flow>> = self.map("FLOWS");
        let widen = |(key, flow)| (StoredAs::<Addr>::widen(key), StoredAs::<Addr>::widen(flow));
        table.iter().map(Result::unwrap).map(widen).collect()
    }

    /// The state of the only connection, on which its two entries agree.
    #[track_caller]
    pub fn state(&mut self) -> State {
        let [(_, one), (_, other)] = self.flows()[..] else { panic!("{:#?}", self.flows()) };
        assert_eq!((one.state, one.expires), (other.state, other.expires));
        one.state
    }

    /// Makes every connection older, as far as the clock, which starts at boot, allows.
    pub fn idle(&mut self, seconds: u32) {
        for (key, flow) in self.flows() {
            self.insert(
                "FLOWS",
                key,
                Flow { expires: flow.expires.saturating_sub(seconds), ..flow },
            );
        }
    }

    pub fn counter(&mut self, map: &str, place: u32) -> u64 {
        self.map::<PerCpuArray<_, u64>>(map).get(&place, 0).unwrap().iter().sum()
    }

    pub fn program(&self, hook: Hook) -> &SchedClassifier {
        self.0.object.program(&program_name(hook)).unwrap().try_into().unwrap()
    }

    pub fn run(&mut self, At(hook, link): At, frame: &[u8], skb: Skb) -> Outcome {
        // The offsets of these fields in `struct __sk_buff`.
        let (mut context, mut context_out) = ([0; 192], [0; 192]);
        for (offset, value) in [
            (8, skb.mark),
            (36, skb.came_by),
            (40, link),
            (48, hook.0.into()),
            (52, skb.control_word),
            (176, skb.gso_size),
        ] {
            context[offset..offset + 4].copy_from_slice(&value.to_ne_bytes());
        }
        // A replay leaves the last held fragment in the buffer.
        let mut out = vec![0; frame.len() + 2000];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut out),
            ctx_in: Some(&context),
            ctx_out: Some(&mut context_out),
            ..TestRunOptions::new()
        };
        let result = self.program(hook).test_run(options).unwrap();
        let action = result.return_value.cast_signed();
        out.truncate(result.data_size_out as usize);
        let [mark, control_word] =
            [8, 52].map(|at| u32::from_ne_bytes(*context_out[at..].first_chunk().unwrap()));
        let fate = match (action, self.new_drop()) {
            (2, Some(reason)) => Fate::Dropped(reason),
            (-1 | 7, Some(reason)) => Fate::Refused(reason),
            (2, None) => Fate::Replayed,
            (-1, None) => Fate::Passed,
            (7, None) if out[..6] == [0; 6] => Fate::Injected,
            (7, None) if control_word == REDIRECTED => Fate::Out,
            (7, None) if out[6..12] == [2; 6] => Fate::Into(ip(10, 0, 0, out[5])),
            other => panic!("the action and the reason are {other:?} for {frame:02x?}"),
        };
        let came_by = match hook {
            _ if fate == Fate::Injected => LOOPBACK.1,
            Hook::FROM_POD | Hook::FROM_ENI | Hook::FROM_LINK => link,
            _ => skb.came_by,
        };
        Outcome { fate, frame: out, skb: Skb { mark, came_by, control_word, ..skb } }
    }

    /// The reason whose counter has moved since the last packet.
    fn new_drop(&mut self) -> Option<DropReason> {
        let now: Vec<_> =
            DropReason::ALL.iter().map(|reason| self.counter("DROPS", reason.0.into())).collect();
        let before = std::mem::replace(&mut self.0.drops, now.clone());
        assert!(
            now.iter().sum::<u64>() <= before.iter().sum::<u64>() + 1,
            "one packet, several drops"
        );
        now.iter()
            .zip(&before)
            .position(|(now, before)| now != before)
            .map(|index| DropReason::ALL[index])
    }

    pub fn send(&mut self, at: At, packet: &Packet) -> Outcome {
        self.run(at, &packet.frame(), Skb::default())
    }

    /// Sends a packet on as the program that has seen it last has left it.
    pub fn forward(&mut self, at: At, packet: &Packet, arrival: &Outcome) -> Outcome {
        self.run(at, &packet.frame(), arrival.skb)
    }

    /// Sends a packet that must meet `fate` unchanged, but for the TTL if it is redirected.
    #[track_caller]
    pub fn carries(&mut self, at: At, packet: &Packet, fate: Fate) {
        let is_routed = matches!(fate, Fate::Into(_) | Fate::Out)
            && [Hook::FROM_POD, Hook::FROM_ENI].contains(&at.0);
        self.send(at, packet).is(fate, &if is_routed { packet.hop() } else { packet.clone() });
    }

    #[track_caller]
    pub fn drops(&mut self, at: At, packet: &Packet, reason: DropReason) {
        assert_eq!(self.send(at, packet).fate, Fate::Dropped(reason), "{packet:?}");
    }

    /// Sends a pod's packet that must leave with the node's address, and returns it as it left.
    #[track_caller]
    pub fn masquerades(&mut self, at: At, packet: &Packet) -> Packet {
        let outcome = self.send(at, packet);
        let left = packet.hop().from(outcome.borrowed_by(packet));
        outcome.is(Fate::Out, &left);
        left
    }
}

impl Outcome {
    #[track_caller]
    pub fn is(&self, fate: Fate, packet: &Packet) {
        assert_eq!(
            (self.fate, ends(&self.frame).map(|end| end.0)),
            (fate, [packet.src.0, packet.dst.0])
        );
        assert_eq!(self.frame[MACS.len()..], packet.frame()[MACS.len()..], "{packet:?}");
    }

    /// Its source, which must be the node's address and one of the ports for SNAT.
    #[track_caller]
    pub fn borrowed(&self) -> End {
        self.borrowed_from(PORTS)
    }

    /// As [`Self::borrowed`], for a client whose port may be a privileged one, and must then stay so.
    #[track_caller]
    pub fn borrowed_by(&self, sent: &Packet) -> End {
        let has_ports = matches!(sent.kind, Kind::Tcp { .. } | Kind::Udp { .. });
        self.borrowed_from(if has_ports && sent.src.1 < 1024 { 1..=1023 } else { PORTS })
    }

    #[track_caller]
    fn borrowed_from(&self, ports: RangeInclusive<u16>) -> End {
        let [source, _] = ends(&self.frame);
        assert!(source.0 == NODE && ports.contains(&source.1), "{source:?}, {:?}", self.fate);
        source
    }
}
