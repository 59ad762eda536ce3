//! A node that is nothing but the programs and their maps.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use aya::maps::lpm_trie::Key;
use aya::maps::{
    Array, ArrayOfMaps, HashMap, IterableMap, LpmTrie, Map, MapData, MapError, PerCpuArray, Queue,
};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use aya::{Ebpf, EbpfLoader, Pod};
use ipnet::Ipv4Net;
use podlane_abi::{
    Account, Addr, Admission, Affinity, Backend, CURRENT_TABLE, ClientKey, Config, Datagram,
    DatagramKey, DropReason, Eni, Flow, FlowKey, Frontend, FrontendKey, Holder, Hook, Local,
    MemberKey, NO_ENI, PolicySwitch, Range, SlotKey, State, Tuple, Usage, mark,
};
use podlane_tests::{Run, bin_dir, object_offset, tools};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use podlane_tests::packet::{End, MACS, Packet, ends};

pub const NODE: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 10);
/// A pod on the primary ENI.
pub const A: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 11);
/// A pod on a secondary ENI.
pub const B: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 12);
/// Another node's pod.
pub const REMOTE: Ipv4Addr = Ipv4Addr::new(10, 0, 9, 9);
pub const INTERNET: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
/// A ClusterIP, in the range that kube-proxy serves.
pub const SERVICE: Ipv4Addr = Ipv4Addr::new(172, 20, 0, 10);
pub const PORTS: std::ops::RangeInclusive<u16> = 40_000..=49_999;
pub const ENTRIES: u32 = 512;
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
    Into(Ipv4Addr),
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
    pub mark: u32,
}

/// The fields of the socket buffer that a test may set.
#[derive(Clone, Copy, Default)]
pub struct Skb {
    pub mark: u32,
    pub gso_size: u32,
    /// The link by which the stack received it, or 0 if it is the node's own.
    pub came_by: u32,
}

struct Loaded {
    object: Ebpf,
    netns: File,
    drops: Vec<u64>,
}

/// The verifier takes a while, so the tests take turns with one copy of the programs.
static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(|| Mutex::new(load().unwrap()));

pub fn program_name(hook: Hook) -> String {
    format!("podlane_{}", hook.name().replace('-', "_"))
}

/// The agent's binary, from its eBPF object on.
pub fn object_bytes() -> anyhow::Result<Vec<u8>> {
    let binary = fs::read(bin_dir()?.join("podlane"))?;
    Ok(binary[object_offset(&binary)?..].to_vec())
}

fn load() -> anyhow::Result<Loaded> {
    let mut loader = EbpfLoader::new();
    for name in ["FLOWS", "FRONTENDS", "BACKENDS", "MEMBERS", "AFFINITY", "ADMITTED"] {
        loader.map_max_entries(name, ENTRIES);
    }
    let mut object = loader.btf(None).load(&object_bytes()?)?;
    for &hook in Hook::ALL {
        let program: &mut SchedClassifier =
            object.program_mut(&program_name(hook)).unwrap().try_into()?;
        program.load()?;
    }
    let mut slots: ArrayOfMaps<_, MapData> = object.take_map("FLOW_TABLES").unwrap().try_into()?;
    let flows: HashMap<_, FlowKey, Flow> = object.map("FLOWS").unwrap().try_into()?;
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
         route add default via 10.0.0.1 dev eni0 onlink\n"
    ))?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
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
        node.reset();
        node
    }

    pub fn reset(&mut self) {
        self.clear::<FlowKey, Flow>("FLOWS");
        self.clear::<Addr, Local>("LOCALS");
        self.clear::<DatagramKey, Datagram>("DATAGRAMS");
        self.clear::<FrontendKey, Backend>("HOST_PORTS");
        self.clear::<FrontendKey, Frontend>("FRONTENDS");
        self.clear::<SlotKey, Backend>("BACKENDS");
        self.clear::<MemberKey, u8>("MEMBERS");
        self.clear::<ClientKey, Affinity>("AFFINITY");
        self.clear::<Tuple, u16>("EARLIER_PORTS");
        self.clear::<FlowKey, u32>("EXHAUSTED");
        self.clear::<Account, i32>("ACCOUNTS");
        while self.map::<Queue<_, Admission>>("ADMITTED").pop(0).is_ok() {}
        self.store("USAGE", 0, Usage { capacity: (ENTRIES / 2).cast_signed(), ..Usage::default() });
        self.store("POLICY", 0, PolicySwitch::default());
        self.store("UNRECORDED", 0, 0_u32);
        self.store("SERVICE_LEASE", 0, 0_u32);
        self.configure(|config| {
            let (first_port, last_port) = PORTS.into_inner();
            let (node, timeouts) = (NODE.into(), TIMEOUTS);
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
            self.store("ENIS", index, Eni { ifindex, gateway: Ipv4Addr::new(10, 0, 0, 1).into() });
        }
        self.give(NODE, Holder::NODE, 0);
        self.give(A, Holder::POD, 0);
        self.give(B, Holder::POD, 1);
        self.range("10.0.0.0/16", 9001, false);
        self.range("203.0.113.0/24", 1500, true);
        self.trie("PROXIED", 16, Addr::from(SERVICE), 1_u8);
    }

    pub fn map<'a, T: TryFrom<&'a mut Map, Error = MapError>>(&'a mut self, name: &str) -> T {
        self.0.object.map_mut(name).unwrap().try_into().unwrap()
    }

    pub fn clear<K: Pod, V: Pod>(&mut self, name: &str) {
        let mut map: HashMap<_, K, V> = self.map(name);
        for key in map.keys().map(Result::unwrap).collect::<Vec<_>>() {
            map.remove(&key).unwrap();
        }
    }

    pub fn store<V: Pod>(&mut self, array: &str, index: u32, value: V) {
        self.map::<Array<_, V>>(array).set(index, value, 0).unwrap();
    }

    pub fn insert<K: Pod, V: Pod>(&mut self, hash: &str, key: K, value: V) {
        self.map::<HashMap<_, K, V>>(hash).insert(key, value, 0).unwrap();
    }

    pub fn trie<K: Pod, V: Pod>(&mut self, name: &str, bits: u32, key: K, value: V) {
        self.map::<LpmTrie<_, K, V>>(name).insert(&Key::new(bits, key), value, 0).unwrap();
    }

    /// Changes the options, and starts a new epoch, which it returns.
    pub fn configure(&mut self, change: impl FnOnce(&mut Config)) -> u32 {
        let mut config = self.map::<Array<_, Config>>("CONFIG").get(&0, 0).unwrap();
        change(&mut config);
        config.epoch += 1;
        self.store("CONFIG", 0, config);
        config.epoch
    }

    pub fn range(&mut self, range: &str, mtu: u16, snat: bool) {
        let range: Ipv4Net = range.parse().unwrap();
        self.trie(
            "RANGES",
            range.prefix_len().into(),
            Addr::from(range.addr()),
            Range { mtu, snat: snat.into() },
        );
        self.configure(|_| ());
    }

    /// Gives an address to a new holder.
    pub fn give(&mut self, address: Ipv4Addr, holder: Holder, eni: u8) {
        let (since, last) = (self.configure(|_| ()), address.octets()[3]);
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
        self.insert("LOCALS", Addr::from(address), local);
    }

    pub fn vacate(&mut self, address: Ipv4Addr) {
        self.give(address, Holder::VACANT, NO_ENI);
    }

    pub fn flows(&mut self) -> Vec<(FlowKey, Flow)> {
        self.map::<HashMap<_, FlowKey, Flow>>("FLOWS").iter().map(Result::unwrap).collect()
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

    pub fn counter(&mut self, map: &str, index: u8) -> u64 {
        self.map::<PerCpuArray<_, u64>>(map).get(&index.into(), 0).unwrap().iter().sum()
    }

    pub fn run(&mut self, At(hook, link): At, frame: &[u8], skb: Skb) -> Outcome {
        // The offsets of these fields in `struct __sk_buff`.
        let (mut context, mut context_out) = ([0; 192], [0; 192]);
        for (offset, value) in [(8, skb.mark), (36, skb.came_by), (40, link), (176, skb.gso_size)] {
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
        let program: &SchedClassifier =
            self.0.object.program(&program_name(hook)).unwrap().try_into().unwrap();
        let result = program.test_run(options).unwrap();
        let action = result.return_value.cast_signed();
        out.truncate(result.data_size_out as usize);
        let mark = u32::from_ne_bytes(context_out[8..12].try_into().unwrap());
        let fate = match (action, self.new_drop()) {
            (2, Some(reason)) => Fate::Dropped(reason),
            (-1 | 7, Some(reason)) => Fate::Refused(reason),
            (2, None) => Fate::Replayed,
            (-1, None) => Fate::Passed,
            (7, None) if out[..6] == [0; 6] => Fate::Injected,
            (7, None) if mark & mark::HANDLED != 0 => Fate::Out,
            (7, None) if out[6..12] == [2; 6] => Fate::Into(Ipv4Addr::new(10, 0, 0, out[5])),
            other => panic!("the action and the reason are {other:?} for {frame:02x?}"),
        };
        Outcome { fate, frame: out, mark }
    }

    /// The reason whose counter has moved since the last packet.
    fn new_drop(&mut self) -> Option<DropReason> {
        let now: Vec<_> =
            DropReason::ALL.iter().map(|reason| self.counter("DROPS", reason.0)).collect();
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

    /// Sends a packet on from the stack, with the mark that it had on its way in.
    pub fn forward(&mut self, at: At, packet: &Packet, arrival: &Outcome) -> Outcome {
        self.run(at, &packet.frame(), Skb { mark: arrival.mark, ..Skb::default() })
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
        let left = packet.hop().from(outcome.borrowed());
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
        let [source, _] = ends(&self.frame);
        assert!(source.0 == NODE && PORTS.contains(&source.1), "{source:?}, {:?}", self.fate);
        source
    }
}
