//! The tables, chains and targets of programs that the fast path may skip.

/// nftables tables that one program has to itself.
const TABLES: [&str; 5] = ["kube-proxy", "aws-cni", "cni_hostport", "docker-bridges", "podlane"];

/// kubelet's and kube-proxy's chains that a built-in chain leads to. They are listed in full,
/// because policy engines such as kube-router also name their chains `KUBE-`.
const KUBERNETES: [&str; 7] = [
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-FIREWALL",
    "KUBE-FORWARD",
    "KUBE-NODEPORTS",
    "KUBE-POSTROUTING",
    "KUBE-PROXY-FIREWALL",
    "KUBE-SERVICES",
];

/// aws-node's and portmap's.
const CNI_PREFIXES: [&str; 5] =
    ["AWS-SNAT-CHAIN", "AWS-CONNMARK-CHAIN", "CNI-E4-", "CNI-E6-", "CNI-HOSTPORT-"];

/// The bit of a connection's mark that aws-node routes by.
const AWS_NODE_MARK: u32 = 0x80;

pub fn is_table(name: &str) -> bool {
    TABLES.contains(&name)
}

/// Docker's chain in `nat` is for the node's own addresses, which take the stack anyway. Its other
/// rules are judged like anyone's, and are harmless because they name its bridges.
pub fn is_chain(table: &str, name: &str) -> bool {
    KUBERNETES.contains(&name)
        || CNI_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || (table, name) == ("nat", "DOCKER")
}

/// Whether an iptables target with these options only keeps aws-node's bit of the mark.
pub fn is_target(name: &str, options: &[u8]) -> bool {
    // `xt_connmark_tginfo1` begins with the value, and then the mask.
    let mask = options.get(4..).and_then(<[u8]>::first_chunk).copied().map(u32::from_ne_bytes);
    name == "CONNMARK" && mask == Some(AWS_NODE_MARK)
}
