//! The lab's own count of bytes, by nftables on the links of the fabric or of a pod.

use std::net::IpAddr;

use podlane_tests::*;
use serde_json::Value;

use crate::Bytes;

/// The port of the servers whose traffic is metered.
pub const PORT: u16 = 7000;

/// Makes every packet on the fabric a real segment. The nodes' programs still see large ones, as they do on an ENA: a
/// link splits them after its egress hook, and merges them before its ingress hook.
pub fn segment_on_the_wire(lab: &Lab) -> Result<()> {
    for host in ["peer", "internet", "aws"] {
        lab.sh(host, "ip link set eth0 gso_max_segs 1")?;
    }
    lab.sh(
        "fabric",
        "for port in $(ip -br link | grep -o '^p[0-9][0-9]*'); do ethtool -K $port tso off; done",
    )?;
    for node in lab.status()?.nodes {
        for link in node.enis.iter().filter_map(|eni| eni.link.as_ref()) {
            lab.sh(
                &node.name,
                &format!("ip link set {link} gso_max_segs 1; ethtool -K {link} gro on"),
            )?;
        }
    }
    Ok(())
}

/// Returns the bytes of the IP packets for and from `server` that the fabric has taken from anybody during `work`.
/// A packet counts where it first enters, and so not again after a NAT gateway.
pub fn on_the_wire(lab: &Lab, server: IpAddr, work: impl FnOnce() -> Result<()>) -> Result<Bytes> {
    let ports = lab.sh("fabric", r"ip -br link | grep -o '^\(p[0-9][0-9]*\|peer\|internet\)'")?;
    let devices = ports.lines().collect::<Vec<_>>().join(", ");
    measure(lab, "fabric", "netdev", &[format!("ingress devices = {{ {devices} }}")], server, work)
}

/// The same for what never reaches the wire, as the client's own stack sees it.
pub fn in_the_client(
    lab: &Lab,
    client: &str,
    server: IpAddr,
    work: impl FnOnce() -> Result<()>,
) -> Result<Bytes> {
    measure(lab, client, "inet", &["prerouting".into(), "postrouting".into()], server, work)
}

fn measure(
    lab: &Lab,
    target: &str,
    family: &str,
    hooks: &[String],
    server: IpAddr,
    work: impl FnOnce() -> Result<()>,
) -> Result<Bytes> {
    let ip = Family::of(server).pick("ip", "ip6");
    // A node's own calls to AWS are left out.
    let rules = format!(
        "ip daddr 192.0.2.0/24 return; ip saddr 192.0.2.0/24 return; {ip} daddr {server} counter name sent; {ip} saddr {server} counter name received;"
    );
    let chains = hooks.iter().enumerate().map(|(number, hook)| {
        format!("chain at{number} {{ type filter hook {hook} priority -450; {rules} }};")
    });
    let table = format!(
        "table {family} tally {{ counter sent {{}}; counter received {{}}; {} }}\n",
        chains.collect::<Vec<_>>().concat()
    );
    lab.command(target, "nft")?.args(["-f", "-"]).feed(&table)?;
    let outcome = work();
    let listed = lab.sh(
        target,
        &format!("nft --json list counters table {family} tally; nft delete table {family} tally"),
    )?;
    let listed: Value = serde_json::from_str(&listed)?;
    outcome.map(|()| {
        [1, 2].map(|place| listed["nftables"][place]["counter"]["bytes"].as_u64().unwrap_or(0))
    })
}

/// A bulk transfer, short connections and datagrams, some of which need fragments inside the VPC.
pub fn mixed_traffic(
    client: &Netns,
    server: (IpAddr, u16),
    datagram_bytes: &[usize],
) -> Result<()> {
    transfer(client, server, 400_000)?;
    for _ in 0..10 {
        Connection::once(client, Protocol::Tcp, server)?;
    }
    let datagrams = Connection::open(client, Protocol::Udp, server)?;
    datagram_bytes
        .iter()
        .cycle()
        .take(20)
        .try_for_each(|&size| datagrams.exchange(&vec![7; size]).map(drop))
}
