//! GRE, ESP and SCTP across the edge of the VPC. Raw sockets stand in for their endpoints.

use podlane_tests::{Family, PodSpec, RawEnd, Result, ensure};

use crate::pair::Pair;

#[test]
fn gre_and_esp_pass_between_a_pod_and_the_outside_whichever_speaks_first() -> Result<()> {
    let pair = Pair::up("{}")?;
    // This is a GRE header for IPv4. To ESP it is an SPI and a sequence number.
    let payload = [0, 0, 8, 0, 0, 0, 0, 1];
    for (site, protocol) in pair.sites().into_iter().flat_map(|site| [(site, 47), (site, 50)]) {
        let open = |host| RawEnd::open(site.netns(host), Family::V4, protocol);
        let (client, server, peer) = (open("client")?, open("server")?, open("peer")?);
        let (seen, _) = client.send(&payload, site.ip("peer"), &peer)?;
        ensure!(seen == site.ip("node"), "{} sent protocol {protocol} from {seen}", site.node);
        peer.send(&payload, seen, &client)?;

        peer.send(&payload, site.ip("server"), &server)?;
        let (seen, _) = server.send(&payload, site.ip("peer"), &peer)?;
        ensure!(
            seen == site.ip("server"),
            "{} answered protocol {protocol} from {seen}",
            site.node
        );
    }
    Ok(())
}

#[test]
fn sctp_passes_snat_and_reaches_a_host_port() -> Result<()> {
    let pair = Pair::up("{}")?;
    let site = &pair.ours;
    let pod = pair.lab.add_pod("node1", PodSpec::from("signalling").host_port("sctp", 3868, 99))?;
    let open = |netns| RawEnd::open(netns, Family::V4, libc::IPPROTO_SCTP);
    let (inside, peer) = (open(&pod.netns)?, open(site.netns("peer"))?);
    let (node, outside) = (site.ip("node"), site.ip("peer"));
    assert_eq!(inside.associate(5000, (outside, 9), (&peer, 9))?, node);
    assert_eq!(peer.associate(6000, (node, 3868), (&inside, 99))?, outside);
    Ok(())
}
