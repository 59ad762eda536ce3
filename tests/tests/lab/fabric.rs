use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use podlane_tests::{
    Connection, Echo, EniSpec, Family, Fault, INTERNET, PEER, Protocol, Result, Spec, TestLab,
    ipv4, ping, transfer,
};

/// Returns whether a UDP datagram of this size makes the round trip. Only a lost one waits for the
/// timeout.
fn passes(lab: &TestLab, from: &str, source: IpAddr, to: IpAddr, size: usize) -> Result<bool> {
    let connection = Connection::open_from(
        &lab.netns(from)?,
        SocketAddr::new(source, 0),
        Protocol::Udp,
        (to, 7),
    )?;
    connection.socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    Ok(connection.exchange(&vec![1; size]).is_ok())
}

#[test]
fn nodes_start_bare_and_reach_each_other_with_their_ttl_unchanged() -> Result<()> {
    for offloads in [true, false] {
        let lab = TestLab::up(Spec::workers(2).no_agent().offloads(offloads))?;
        let state = "cat /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/ens5/rp_filter; ls -A /opt/cni/bin /sys/fs/bpf";
        assert_eq!(lab.sh("node1", state)?, "0\n1\n/opt/cni/bin:\n\n/sys/fs/bpf:\n");
        let (node1, node2) = (lab.netns("node1")?, lab.ip("node2")?);
        for target in [node2, PEER, INTERNET, ipv4(10, 0, 0, 1)] {
            assert_eq!(ping(&node1, target)?, 64, "{target}");
        }
        let _echo = Echo::start(&lab.netns("node2")?, 7)?;
        assert_eq!(transfer(&node1, (node2, 7), 1 << 20)?.source.ip(), lab.ip("node1")?);
    }
    Ok(())
}

#[test]
fn an_address_works_only_while_it_is_assigned_to_the_sending_eni() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let _echoes = [Echo::start(&lab.netns("peer")?, 7)?, Echo::start(&lab.netns("internet")?, 7)?];
    lab.fault(Fault::AddEni(EniSpec::on("node1")))?;
    lab.fault(Fault::AddAddresses {
        eni: lab.node("node1")?.enis[0].id.clone(),
        count: 1,
        prefixes: false,
    })?;
    let enis = lab.node("node1")?.enis;
    let (own, foreign) = (enis[0].addresses[0], enis[1].primary_ip);
    lab.sh(
        "node1",
        &format!("ip address add {own}/32 dev ens5; ip address add {foreign}/32 dev ens5"),
    )?;

    assert!(passes(&lab, "node1", own, PEER, 8)?);
    assert!(!passes(&lab, "node1", foreign, PEER, 8)?, "the address belongs to another ENI");
    assert!(!passes(&lab, "node1", own, INTERNET, 8)?, "only primary addresses reach the internet");
    lab.fault(Fault::RemoveAddress { address: own })?;
    assert!(!passes(&lab, "node1", own, PEER, 8)?);
    Ok(())
}

#[test]
fn the_hop_to_the_internet_silently_drops_what_exceeds_1500_bytes() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let _echoes = [Echo::start(&lab.netns("peer")?, 7)?, Echo::start(&lab.netns("internet")?, 7)?];
    let node = lab.ip("node1")?;
    assert!(passes(&lab, "node1", node, PEER, 8900)?);
    assert!(passes(&lab, "node1", node, INTERNET, 1400)?);
    assert!(!passes(&lab, "node1", node, INTERNET, 1472)?, "the reply is longer than the request");
    assert!(!passes(&lab, "node1", node, INTERNET, 1473)?);

    let bulk = Connection::open(&lab.netns("node1")?, Protocol::Tcp, (INTERNET, 7))?;
    bulk.socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    assert!(
        bulk.exchange(&vec![1; 30_000]).is_err(),
        "segmentation offload must not smuggle large segments through"
    );
    Ok(())
}

#[test]
fn an_eni_appears_as_a_link_that_is_down_and_goes_when_detached() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let eni = lab.fault(Fault::AddEni(EniSpec::on("node1")))?.expect("an id");
    let mac = lab.node("node1")?.enis[1].mac.clone();
    let links = lab.sh("node1", "ip -brief link")?;
    assert!(links.lines().any(|line| line.contains(&mac) && line.contains("DOWN")), "{links}");
    lab.fault(Fault::DetachEni { eni })?;
    assert!(!lab.sh("node1", "ip -brief link")?.contains(&mac));
    lab.fault(Fault::AddEni(EniSpec::on("node1")))?;
    assert_eq!(ping(&lab.netns("node1")?, PEER)?, 64);
    Ok(())
}

#[test]
fn a_sandbox_is_a_namespace_of_its_own_that_goes_with_the_lab() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let pod = lab.add_sandbox("node1", "web")?;
    assert_eq!(lab.sh("web", "ls /sys/class/net | grep -c ens || true")?, "0\n");
    assert_eq!(ping(&pod.netns, Family::V4.loopback())?, 64);
    assert!(lab.add_sandbox("node1", "web").is_err());
    let folder = lab.folder().to_owned();
    drop(lab);
    assert!(!pod.netns.path().exists() && !folder.exists());
    Ok(())
}
