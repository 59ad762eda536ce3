//! The maps of the program that reads pods' DNS messages.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Read,
    net::IpAddr,
};

use anyhow::{Context, Result};
use aya::{
    Pod,
    maps::{Array, HashMap, IterableMap, MapData},
};
use ipnet::IpNet;
use podlane_abi::{
    Addr6, Chunk, ChunkKey, DnsClient, DnsConfig, DnsStreams, HostName, Local, Lookup, LookupKey,
    NameDigest, NameKey, dns_client_group, wide::ClientKey,
};

use super::{
    maps::{self, MapSpec, Scalars, scalar},
    mirror::{Mirror, group_key},
    policy::generations_in_force,
    sys,
    table::{Table, Trie},
};
use crate::clock;

/// For how many seconds every pod's answers are read after an observer has last asked for that.
const OBSERVER_LEASE: u32 = 10;

/// What the agent tells the program.
pub struct DnsMaps {
    config: DnsConfig,
    config_map: Array<MapData, DnsConfig>,
    resolvers: Mirror<(Addr6, u32), u8>,
}

impl DnsMaps {
    /// The first agent of a boot chooses the secret. Later ones keep it, since the look-ups depend on it.
    pub fn open() -> Result<Self> {
        let mut config_map: Array<_, DnsConfig> = maps::open(maps::DNS_CONFIG)?;
        let mut config = config_map.get(&0, 0)?;
        if config.key == NameKey::default() {
            let mut random = [[0; 8]; 2];
            let read = File::open("/dev/urandom")
                .and_then(|mut it| it.read_exact(random.as_flattened_mut()));
            read.context("cannot read /dev/urandom")?;
            config.key = NameKey(random.map(u64::from_ne_bytes));
            config_map.set(0, config, 0)?;
        }
        Ok(Self { config, config_map, resolvers: Mirror::open(maps::RESOLVERS, Table::trie)? })
    }

    pub fn key(&self) -> NameKey {
        self.config.key
    }

    /// Each of the trusted `resolvers` has its rank in the order in which `explain` asks them.
    pub fn set(&mut self, resolvers: &BTreeMap<IpNet, u8>, grace: u32) -> Result<()> {
        if self.config.grace != grace {
            self.config_map.set(0, DnsConfig { grace, ..self.config }, 0)?;
            self.config.grace = grace;
        }
        let key = |range: &IpNet| {
            let open_bits = range.max_prefix_len() - range.prefix_len();
            (Addr6::mapped(range.network()), 128 - u32::from(open_bits))
        };
        self.resolvers
            .replace(&resolvers.iter().map(|(range, &rank)| (key(range), rank)).collect())
            .map(drop)
    }
}

/// Has the answers to every pod read for the next seconds, and not only those to pods whose rules have names.
pub fn observe_dns() -> Result<()> {
    Scalars::open()?.set(scalar::OBSERVER_LEASE, clock::second() + OBSERVER_LEASE)
}

/// What the node's pods have looked up.
pub struct HostLookups {
    lookups: Table<LookupKey, Lookup>,
    names: Table<NameDigest, HostName>,
    locals: Table<IpAddr, Local>,
    peers: Trie<ClientKey, u32>,
    generations: Vec<u32>,
}

impl HostLookups {
    pub fn open() -> Result<Self> {
        Ok(Self {
            lookups: Table::hash(maps::LOOKUPS)?,
            names: Table::hash(maps::HOST_NAMES)?,
            locals: Table::hash(maps::LOCALS)?,
            peers: Table::trie(maps::PEERS)?,
            generations: generations_in_force()?,
        })
    }

    /// The secret from which the digests of names are made.
    pub fn name_key() -> Result<NameKey> {
        Ok(maps::open::<Array<MapData, DnsConfig>>(maps::DNS_CONFIG)?.get(&0, 0)?.key)
    }

    /// The trusted resolvers that are single addresses, with the best first.
    pub fn resolvers() -> Result<Vec<IpAddr>> {
        let all = Trie::<Addr6, u8>::trie(maps::RESOLVERS)?.entries()?.into_iter();
        let single = all.filter(|&((_, bits), _)| bits == 128);
        let ranked: BTreeSet<_> = single.map(|((address, _), rank)| (rank, address)).collect();
        Ok(ranked.into_iter().map(|(_, address)| IpAddr::from(address).to_canonical()).collect())
    }

    /// Where a look-up of `server` is, or would be. `None` if the client is no pod of this node.
    pub fn key(&self, client: IpAddr, server: IpAddr) -> Option<LookupKey> {
        let veth = self.locals.get(client).filter(Local::is_pod)?.ifindex;
        let in_group =
            |&generation| self.peers.get(group_key(dns_client_group(generation), client.into()));
        let pod = self.generations.iter().find_map(in_group).unwrap_or(veth);
        Some(LookupKey { pod, address: Addr6::mapped(server) })
    }

    pub fn get(&self, client: IpAddr, server: IpAddr) -> Option<Lookup> {
        self.lookups.get(self.key(client, server)?)
    }

    /// The text of a name that some pod has asked for lately. A label can have any bytes, so they are escaped.
    pub fn text(&self, name: NameDigest) -> Option<String> {
        let bytes = self.names.get(name)?.0.map(u64::to_le_bytes);
        let (mut rest, mut labels) = (bytes.as_flattened(), Vec::new());
        while let Some(length) = rest.first().map(|&it| usize::from(it)).filter(|&it| it != 0) {
            labels.push(rest.get(1..=length)?.escape_ascii().to_string().replace('.', "\\."));
            rest = rest.get((length + 1).next_multiple_of(8)..)?;
        }
        Some(labels.join("."))
    }
}

/// Deletes what the program keeps for pods that have gone, and gives their look-ups back to the pool.
pub fn forget_departed_clients(locals: &Table<IpAddr, Local>) -> Result<()> {
    let mut clients: HashMap<MapData, u32, DnsClient> = maps::open(maps::DNS_CLIENTS)?;
    // A pod is among the locals before it can be a client.
    let mut gone: BTreeSet<_> = clients.keys().flatten().collect();
    locals.for_each(|_, local| {
        if local.is_pod() {
            gone.remove(&local.ifindex);
        }
    })?;
    if gone.is_empty() {
        return Ok(());
    }
    delete_where::<LookupKey, Lookup>(maps::LOOKUPS, |key| gone.contains(&key.pod))?;
    delete_where::<ChunkKey, Chunk>(maps::DNS_CHUNKS, |key| gone.contains(&key.pod))?;
    delete_where::<u32, DnsStreams>(maps::DNS_STREAMS, |pod| gone.contains(pod))?;
    gone.iter().try_for_each(|pod| clients.remove(pod))?;
    let mut scalars = Scalars::open()?;
    let beyond = |(_, client): (u32, DnsClient)| client.lookups.saturating_sub(Lookup::GUARANTEED);
    let in_use: u32 = clients.iter().flatten().map(beyond).sum();
    scalars
        .set(scalar::LOOKUPS_RETURNED, scalars.get(scalar::LOOKUPS_BORROWED)?.wrapping_sub(in_use))
}

fn delete_where<K: Pod, V: Pod>(map: MapSpec, is_meant: impl Fn(&K) -> bool) -> Result<()> {
    let (mut map, mut meant): (HashMap<MapData, K, V>, _) = (maps::open(map)?, Vec::new());
    sys::for_each_entry(map.map(), |key: K, _: u8| meant.extend(is_meant(&key).then_some(key)))?;
    Ok(meant.iter().try_for_each(|key| map.remove(key))?)
}
