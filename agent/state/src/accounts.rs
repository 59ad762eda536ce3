//! Says whose the programs' counts of bytes are, and keeps the counts of pods and Services that have gone.

use std::{collections::BTreeMap, net::SocketAddr};

use podlane_abi::PeerClass;
use podlane_messages::{
    traffic::{Peer, TrafficRow, Volume},
    workload::Workload,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// So many workloads keep the bytes of their former pods under their own names.
pub const MOST_DEPARTED: usize = 500;
/// The workload that stands for several which have gone long ago.
pub const OTHERS: &str = "(others)";

/// What the programs count bytes for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CountedEnd {
    /// A pod, by the index of its veth. The kernel uses no index twice.
    Veth(u32),
    /// A Service's address and port, and the protocol.
    Frontend(SocketAddr, u8),
}

/// The bytes that were sent and received, by the code of their [`PeerClass`].
pub type ByClass = BTreeMap<u8, [u64; 2]>;
pub type Counts = BTreeMap<CountedEnd, ByClass>;
pub type Owners = BTreeMap<CountedEnd, Owner>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub namespace: String,
    /// That of the pod, or of the Service.
    pub name: String,
    /// Absent until the API server has described the pod.
    pub workload: Option<Workload>,
}

impl Owner {
    /// `name` is `NAMESPACE/NAME`, and may go on with `:PORT`. It is absent for a Service that has gone unseen.
    pub fn service(name: Option<&str>) -> Self {
        let (namespace, rest) = name.and_then(|it| it.split_once('/')).unwrap_or(("", OTHERS));
        let name = rest.split(':').next().unwrap_or(rest);
        let workload = Some(Workload::new(Workload::SERVICE, name));
        Self { namespace: namespace.to_owned(), name: name.to_owned(), workload }
    }

    fn account(&self) -> Account {
        let itself = || Workload::new(Workload::POD, &self.name);
        (self.namespace.clone(), self.workload.clone().unwrap_or_else(itself))
    }
}

/// A namespace, and a workload of it.
type Account = (String, Workload);

/// The store keeps this, so its fields' names are part of that format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Accounts {
    /// When the counting has begun, in seconds of the maps' clock.
    pub since: u32,
    #[serde(serialize_with = "write_pairs", deserialize_with = "read_pairs")]
    pub owners: Owners,
    /// The account that has lost a pod last comes last.
    departed: Vec<(Account, ByClass)>,
}

fn write_pairs<S: Serializer>(owners: &Owners, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(owners)
}

fn read_pairs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Owners, D::Error> {
    Vec::deserialize(deserializer).map(Owners::from_iter)
}

impl Accounts {
    pub fn starting_at(since: u32) -> Self {
        Self { since, ..Self::default() }
    }

    /// What is known of a pod's workload stays, since the pod leaves the API before its veth goes.
    pub fn open(&mut self, source: CountedEnd, owner: Owner) {
        let known = self.owners.entry(source).or_insert_with(|| owner.clone());
        known.workload = known.workload.take().or(owner.workload);
    }

    /// Moves a source's final counts to its workload. From now on, what the programs have for it is nobody's.
    pub fn close(&mut self, source: CountedEnd, counts: &Counts) {
        if let Some((owner, bytes)) = self.owners.remove(&source).zip(counts.get(&source)) {
            self.add_departed(owner.account(), bytes);
        }
        // A namespace keeps the bytes of its oldest workloads together, and the node those of its oldest namespaces.
        while self.departed.len() > MOST_DEPARTED {
            let ((namespace, workload), bytes) = self.departed.remove(0);
            let namespace = if workload.name == OTHERS { String::new() } else { namespace };
            self.add_departed((namespace, Workload::new(Workload::POD, OTHERS)), &bytes);
        }
    }

    fn add_departed(&mut self, account: Account, bytes: &ByClass) {
        let earlier = self.departed.extract_if(.., |(it, _)| *it == account).next();
        let mut sums = earlier.map(|(_, sums)| sums).unwrap_or_default();
        for (&class, &[sent, received]) in bytes {
            let sum = sums.entry(class).or_default();
            *sum = [sum[0] + sent, sum[1] + received];
        }
        self.departed.push((account, sums));
    }

    pub fn has_unnamed_frontend(&self, counts: &Counts) -> bool {
        counts
            .keys()
            .any(|it| matches!(it, CountedEnd::Frontend(..)) && !self.owners.contains_key(it))
    }

    /// A row for each workload and peer that has any bytes.
    pub fn rows(&self, counts: &Counts) -> Vec<TrafficRow> {
        let present = counts
            .iter()
            .filter_map(|(source, bytes)| Some((self.owners.get(source)?.account(), bytes)));
        let mut sums = BTreeMap::<_, Volume>::new();
        for (account, bytes) in
            present.chain(self.departed.iter().map(|(it, bytes)| (it.clone(), bytes)))
        {
            for (peer, volume) in volumes(bytes) {
                *sums.entry((account.clone(), peer)).or_default() += volume;
            }
        }
        let row = |(((namespace, workload), peer), volume)| TrafficRow {
            namespace,
            workload,
            peer,
            volume,
        };
        sums.into_iter().map(row).filter(|row| row.volume.total() > 0).collect()
    }
}

/// Several classes have the peer `nat-gateway`.
pub fn volumes(bytes: &ByClass) -> impl Iterator<Item = (Peer, Volume)> {
    use PeerClass as Class;
    bytes.iter().map(|(&code, &[sent_bytes, received_bytes])| {
        let class = Class(code);
        let peer = match class {
            Class::NODE => Peer::Node,
            Class::ZONE => Peer::Zone,
            Class::OTHER_ZONE => Peer::OtherZone,
            Class::VPC => Peer::Vpc,
            Class::PEERED => Peer::Peered,
            Class::S3 => Peer::S3,
            Class::DYNAMODB => Peer::Dynamodb,
            _ if class.crosses_nat_gateway() => Peer::NatGateway,
            _ => Peer::Internet,
        };
        let if_among = |classes: &[Class]| {
            if classes.contains(&class) { sent_bytes + received_bytes } else { 0 }
        };
        let volume = Volume {
            sent_bytes,
            received_bytes,
            s3_bytes: if_among(&[Class::NAT_TO_S3, Class::FAR_NAT_TO_S3]),
            dynamodb_bytes: if_among(&[Class::NAT_TO_DYNAMODB, Class::FAR_NAT_TO_DYNAMODB]),
            other_zone_bytes: if_among(&[
                Class::FAR_NAT,
                Class::FAR_NAT_TO_S3,
                Class::FAR_NAT_TO_DYNAMODB,
            ]),
        };
        (peer, volume)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(namespace: &str, name: &str, deployment: Option<&str>) -> Owner {
        let workload = deployment.map(|name| Workload::new("Deployment", name));
        Owner { namespace: namespace.into(), name: name.into(), workload }
    }

    fn ten_bytes_for(veths: impl IntoIterator<Item = u32>) -> Counts {
        veths
            .into_iter()
            .map(|veth| (CountedEnd::Veth(veth), [(PeerClass::ZONE.0, [10, 0])].into()))
            .collect()
    }

    #[test]
    fn a_workload_keeps_the_bytes_of_a_pod_that_has_gone_and_has_them_once() {
        let (mut accounts, counts) = (Accounts::default(), ten_bytes_for([1, 2]));
        accounts.open(CountedEnd::Veth(1), pod("shop", "web-a", None));
        for (veth, name) in [(1, "web-a"), (2, "web-b")] {
            accounts.open(CountedEnd::Veth(veth), pod("shop", name, Some("web")));
        }
        accounts.open(CountedEnd::Veth(1), pod("shop", "web-a", None));
        // An agent that dies after saving this leaves the pod's counts in the map.
        accounts.close(CountedEnd::Veth(1), &counts);
        let stored = serde_json::to_string(&accounts).unwrap();
        let mut accounts: Accounts = serde_json::from_str(&stored).unwrap();
        accounts.close(CountedEnd::Veth(1), &counts);
        let rows: Vec<_> = accounts.rows(&counts).iter().map(TrafficRow::cells).collect();
        assert_eq!(rows, [["shop", "deployment/web", "zone", "20 B", "0 B"]]);
    }

    #[test]
    fn however_many_pods_have_gone_the_accounts_stay_few_and_lose_no_byte() {
        for namespaces in [3, 2000] {
            let mut accounts = Accounts::default();
            for veth in 0..2000 {
                let (namespace, name) = ((veth % namespaces).to_string(), veth.to_string());
                accounts.open(CountedEnd::Veth(veth), pod(&namespace, &name, None));
                accounts.close(CountedEnd::Veth(veth), &ten_bytes_for([veth]));
            }
            let rows = accounts.rows(&Counts::new());
            assert_eq!(rows.len(), MOST_DEPARTED);
            assert_eq!(rows.iter().map(|row| row.volume.total()).sum::<u64>(), 20_000);
            assert_eq!(rows.iter().any(|row| row.namespace.is_empty()), namespaces > 3);
        }
    }
}
