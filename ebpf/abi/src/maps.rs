//! The list of the maps. The programs' definitions and the agent's [`MapSpec`]s are both made from it.

/// A map, as user space finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapSpec {
    /// Its name in an eBPF object. It is pinned under this name in lower case.
    pub name: &'static str,
    pub scope: Scope,
    pub contents: Contents,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Each IP family has an instance, whose pin ends with [`crate::IpFamily::map_suffix`].
    EachFamily,
    /// The programs of both families use one instance.
    Shared,
}

/// Who writes a map, and how long it lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Only user space writes it. It is pinned, and one release hands it on to the next.
    Input,
    /// The programs write it. It is pinned and handed on too.
    Output,
    /// It indexes the flow table. It is pinned, and made anew whenever the programs are, because
    /// other programs may not have kept it up.
    FlowIndex,
    /// It is not pinned, and lives as long as the programs.
    Scratch,
}

/// Calls a macro with the list of the maps.
///
/// Each item is `NAME: Type = Contents;`. A map of each family also names the function by which the
/// pipeline finds it, and `A` stands for that family's addresses. The agent sizes the maps of size 1
/// that are no arrays, and the DNS program's workspaces. Linux 6.1 lets a program use 64 maps.
#[macro_export]
macro_rules! with_maps {
    ($consumer:ident) => {
        $consumer! {
            each_family {
                /// The node's address, its options and the epoch.
                CONFIG as config: Array<Config<A>, 1> = Input;
                /// The addresses of the node and of its pods.
                LOCALS as locals: Table<A, Local, 16_384> = Input;
                /// The ENIs, by their device index.
                ENIS as enis: Array<Eni<A>, 256> = Input;
                /// The path MTU of each destination, and whether pods reach it through SNAT.
                RANGES as ranges: LpmTrie<A, Range, 4096> = Input;
                /// The destinations that kube-proxy may rewrite.
                PROXIED as proxied: LpmTrie<A, u8, 262_144> = Input;
                /// The addresses whose connections always cross the stack.
                STACK_RANGES as stack_ranges: LpmTrie<A, u8, 16_384> = Input;
                /// The sources that pods may use besides their own address.
                POD_SOURCES as pod_sources: LpmTrie<ClientKey<A>, u8, 16_384> = Input;

                /// The flow table, and the previous one while the agent moves it to another size.
                FLOW_TABLES as flow_tables: ArrayOfMaps<Table<FlowKey<A>, Flow<A>, 1>, 2> = Output;
                /// No program names this map. The agent puts it, or an earlier one, into `FLOW_TABLES`.
                FLOWS as flows: Table<FlowKey<A>, Flow<A>, 1> = Scratch;
                /// How many connections have been admitted, and the ends of the queues that they wait in.
                ADMISSIONS as admissions: Array<Admissions<A>, 1> = FlowIndex;
                /// The connections in those queues.
                ADMITTED_BATCHES as admitted_batches: Table<BatchKey, Batch<A>, 1> = FlowIndex;
                /// How many of the admitted connections each account has.
                ACCOUNTS as accounts: Table<Account, i32, 32_768> = FlowIndex;
                /// The second in which no source port was found for a destination. Under the protocol 0, it has
                /// the SNAT port of a connection that is being opened again, by its client and its server.
                PORT_NOTES as port_notes: LruHashMap<FlowKey<A>, u32, 2048> = Scratch;
                /// Fragments that came before the first of their datagram.
                HELD_FRAGMENTS as held_fragments: Array<HeldFragment<A>, { HELD_FRAGMENT_SLOTS as usize }> = Scratch;
                /// The ports of the fragmented datagrams that are under way.
                DATAGRAMS as datagrams: LruHashMap<DatagramKey<A>, Datagram<A>, 4096> = Output;

                /// The pod behind each hostPort.
                HOST_PORTS as host_ports: Table<FrontendKey<A>, Backend<A>, 16_384> = Input;
                /// The ports of the node's addresses that the firewall keeps from conntrack, and so from
                /// kube-proxy, as node-local DNS does.
                UNTRACKED_PORTS as untracked_ports: Table<FrontendKey<A>, u8, 1024> = Input;
                /// The addresses and ports of the Services that podlane translates.
                FRONTENDS as frontends: Table<FrontendKey<A>, Frontend, 1> = Input;
                /// The backends that get new connections, by their place in a set.
                BACKENDS as backends: Table<SlotKey, Backend<A>, 1> = Input;
                /// Whether a backend is in a set.
                MEMBERS as members: Table<MemberKey<A>, u8, 1> = Input;
                /// The clients that a load balancer's address admits.
                SOURCE_RANGES as source_ranges: LpmTrie<ClientKey<A>, u8, 65_536> = Input;
                /// The last backend of each client of a Service with session affinity.
                AFFINITY as affinity: LruHashMap<ClientKey<A>, Affinity<A>, 1> = Output;

                /// The rule sets of the node's pods.
                SUBJECTS as subjects: Table<SubjectKey, Subject<A>, 8192> = Input;
                /// The class of each address. The group of a key is its generation.
                PEERS as peers: LpmTrie<ClientKey<A>, u32, 2_097_152> = Input;
                /// Until when replies are expected, for the protocols that the flow table does not hold.
                EXCHANGES as exchanges: LruHashMap<FlowKey<A>, u32, 2048> = Output;
                /// The connections that policy has denied lately.
                DENIALS as denials: LruHashMap<FlowKey<A>, Denial<A>, 2048> = Output;

                /// The class of each range, in the VPC and in each route table of the node's zone.
                PEER_CLASSES as peer_classes: LpmTrie<ClientKey<A>, Destination, 65_536> = Input;
                /// The bytes of each pod, and those that the node has passed on for Services.
                TRAFFIC as traffic: PerCpuTable<TrafficKey<A>, ByteCounts, 16_384> = Output;
                /// The bytes of pods' connections, while somebody observes those.
                CONNECTION_BYTES as connection_bytes: Table<FlowKey<A>, ByteCounts, 65_536> = Output;

                /// Which packets are reported in `TRACE`.
                TRACE_FILTER as trace_filter: Array<TraceFilter<A>, 1> = Input;
                /// What the programs have decided about single packets.
                TRACE as trace: RingBuf<TraceEvent<A>, 131_072> = Output;

                /// The packet that a CPU is handling, the pods that it has seen lately, and its notes of the last packets that it has handed to the stack.
                CPU_STATE as cpu_state: PerCpuArray<CpuState<A>, 1> = Scratch;
            }
            shared {
                /// Each [`crate::CalledProgram`] that the node needs.
                TAIL_CALLS: ProgramArray<16> = Input;
                /// Single numbers, at the places that the module `scalar` names.
                SCALARS: Array<u32, { scalar::PLACES }> = Output;
                /// The links, by index, that are of one of the kinds in the module `link_kind`.
                LINK_KINDS: Table<u32, u8, 4096> = Input;
                /// Each branch's MAC by its VLAN id, and two bytes of padding.
                BRANCH_MACS: Array<[u8; 8], 128> = Input;
                /// By VLAN id, the MAC of a branch's router. It is zero if that is the trunk's router.
                BRANCH_ROUTERS: Array<[u8; 8], 128> = Input;

                /// The generation of the policy maps that is in force.
                POLICY: Array<PolicySwitch, 1> = Input;
                /// The verdict for each rule set, class and port.
                POLICY_RULES: LpmTrie<RuleKey, Ruling, 2_097_152> = Input;
                /// How many connections each policy has denied.
                DENIAL_COUNTS: Table<DenialCause, u64, 4096> = Output;

                /// The secret for the digests of names, and the grace of a grant.
                DNS_CONFIG: Array<DnsConfig, 1> = Input;
                /// The trusted resolvers, with IPv4 mapped. `explain` asks one with the lowest value.
                RESOLVERS: LpmTrie<Addr6, u8, 4096> = Input;
                /// The packet that a CPU is handing to the DNS program.
                DNS_HANDOFF: PerCpuArray<DnsPacket, 1> = Output;
                /// The pods whose DNS messages are read.
                DNS_CLIENTS: Table<u32, DnsClient, 2048> = Output;
                /// Their connections to resolvers, and their fragmented answers.
                DNS_STREAMS: Table<u32, DnsStreams, 2048> = Output;
                /// The parts of messages that have not wholly arrived.
                DNS_CHUNKS: Table<ChunkKey, Chunk, 8192> = Output;
                /// The addresses that each pod has looked up.
                LOOKUPS: Table<LookupKey, podlane_abi::Lookup, 65_536> = Output;
                /// The names that pods have asked for lately. Only reports use them.
                HOST_NAMES: LruHashMap<NameDigest, HostName, 2048> = Output;
                /// The working state of the DNS program, by CPU. It is too large for a per-CPU array.
                DNS_WORKSPACES: Array<Workspace, 1> = Scratch;

                /// Packets by their path, the events of the flow table, and DNS answers by their outcome.
                COUNTERS: PerCpuArray<u64, { 2 * MOST_CODES }> = Output;
                /// Dropped packets, by the reason.
                DROPS: PerCpuArray<u64, MOST_CODES> = Output;
                /// Packets that were dropped on their way from or to a pod, by [`crate::pod_drop_key`].
                POD_DROPS: LruHashMap<u32, u64, 2048> = Output;
            }
        }
    };
}

macro_rules! specs {
    (
        each_family { $($(#[$doc:meta])* $name:ident as $function:ident: $map:ty = $contents:ident;)+ }
        shared { $($(#[$shared_doc:meta])* $shared:ident: $shared_map:ty = $shared_contents:ident;)+ }
    ) => {
        $(specs!(@one $(#[$doc])* $name, EachFamily, $contents);)+
        $(specs!(@one $(#[$shared_doc])* $shared, Shared, $shared_contents);)+
        pub const ALL: &[MapSpec] = &[$($name,)+ $($shared,)+ AYA_LOGS];
    };
    (@one $(#[$doc:meta])* $name:ident, $scope:ident, $contents:ident) => {
        $(#[$doc])*
        pub const $name: MapSpec =
            MapSpec { name: stringify!($name), scope: Scope::$scope, contents: Contents::$contents };
    };
}

with_maps!(specs);
specs!(@one
    /// The programs' log, which aya-log defines.
    AYA_LOGS, Shared, Output
);

/// The places in [`SCALARS`].
pub mod scalar {
    /// Until this second, the agent vouches for the frontends and their backends, which kube-proxy may
    /// go on changing without it. It is 0 if there is no kube-proxy.
    pub const FRONTENDS_LEASE: u32 = 0;
    /// Until this second, the agent vouches for the list of the destinations that kube-proxy may rewrite.
    pub const PROXIED_LEASE: u32 = 1;
    /// Until this second, conntrack may know of a connection that the flow table had no room for.
    pub const UNRECORDED_UNTIL: u32 = 2;
    /// The index of the trunk's link, or [`crate::NO_TRUNK`]. It is 0 on a node that has neither a
    /// trunk nor a branch.
    pub const TRUNK: u32 = 3;
    /// Until this second, the agent vouches that the fast path skips none of the firewall's rules. It is 0
    /// if the settings say to skip them.
    pub const FAST_PATH_LEASE: u32 = 4;
    /// Not 0 if the firewall has a rule that may exempt a pod's connection from SNAT.
    pub const HAS_SNAT_EXEMPTIONS: u32 = 5;
    /// Until this second, somebody watches connections, so the DNS messages of every pod are read.
    pub const OBSERVER_LEASE: u32 = 6;
    /// What the programs have added up of the look-ups that pods have beyond their guarantee.
    pub const LOOKUPS_BORROWED: u32 = 7;
    /// How many of those have gone with their pods. Only the agent writes it.
    pub const LOOKUPS_RETURNED: u32 = 8;
    /// Not 0 if the settings say not to count pods' bytes.
    pub const IS_COUNTING_OFF: u32 = 9;
    /// Until this second, somebody observes allowed connections, so the bytes of each are counted.
    pub const CONNECTION_BYTES_LEASE: u32 = 10;
    /// Not 0 while some link is a network's.
    pub const HAS_NETWORKS: u32 = 11;
    /// The length of the array. It leaves room for later numbers.
    pub const PLACES: usize = 32;
}
