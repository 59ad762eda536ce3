//! SNAT under pressure.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use etherparse::{SlicedPacket, TransportSlice};
use podlane_abi::DropReason;
use podlane_tests::packet::{ACK, Kind, Packet, syn, udp};
use podlane_tests::{
    Connection, Context, Echo, Family, INTERNET, Netns, PATIENCE, PEER, Pins, Pod, Protocol,
    Result, Spec, TestLab, bail, close_socket, ensure, eventually, in_parallel,
};
use socket2::{Domain, Socket, Type};

use crate::raw::Raw;
use crate::{PORT, with_and_without_offloads};

pub fn udp_socket(netns: &Netns, port: u16) -> Result<UdpSocket> {
    let socket = netns.enter(|| Ok(UdpSocket::bind((Family::V4.any(), port))?))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

fn receive(socket: &UdpSocket) -> Result<(String, SocketAddr)> {
    let mut buffer = [0; 64];
    let (length, source) = socket.recv_from(&mut buffer)?;
    Ok((String::from_utf8_lossy(&buffer[..length]).into(), source))
}

/// The range is above the ephemeral ports, one of which the agent's own connections could hold.
#[test]
fn pods_and_the_node_share_one_source_port_and_stay_in_the_range() -> Result<()> {
    with_and_without_offloads(&Spec::workers(1).settings("snat: {portRange: 62000-62007}"), |lab| {
        let pods = (0..7).map(|n| Ok(lab.add_pod("node1", &format!("pod{n}"))?.netns));
        let clients = pods.chain([lab.netns("node1")]).collect::<Result<Vec<_>>>()?;
        let source = SocketAddr::new(Family::V4.any(), 62_000);
        for (port, protocol) in (PORT..).zip([Protocol::BOTH; 3].concat()) {
            let _server = Echo::start(&lab.netns("internet")?, port)?;
            let open = |client| {
                let connection = Connection::open_from(client, source, protocol, (INTERNET, port))?;
                connection.round_trip().map(|_| connection)
            };
            let connections =
                in_parallel(&clients, open).into_iter().collect::<Result<Vec<_>>>()?;
            let ports =
                connections.iter().map(|connection| Ok(connection.round_trip()?.source.port()));
            assert_eq!(ports.collect::<Result<BTreeSet<_>>>()?, (62_000..=62_007).collect());
        }
        Ok(())
    })
}

/// The clients are raw sockets, and the server accepts last, so no descriptor is held for each.
#[test]
fn twenty_five_thousand_connections_to_one_server_are_open_at_once() -> Result<()> {
    const EACH: u16 = 12_500;
    let lab = TestLab::up(Spec::workers(1).settings("snat: {portRange: 32768-60999}"))?;
    let internet = lab.netns("internet")?;
    internet.set_sysctl("core/somaxconn", "30000")?;
    let server = internet.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    server.bind(&SocketAddr::new(INTERNET, PORT).into())?;
    server.listen(30_000)?;
    server.set_read_timeout(Some(PATIENCE))?;
    let connect = |name| {
        let pod = lab.add_pod("node1", name)?;
        let raw = Raw::open(&pod.netns, Family::V4)?;
        let handshake = |port| {
            let first = Packet { payload: vec![], ..syn((pod.ip, port), (INTERNET, PORT)) };
            raw.send(&first)?;
            let ack = acknowledgement(&raw, port)?;
            let ack =
                Packet { kind: Kind::Tcp { flags: ACK, seq: 1001, ack, options: vec![] }, ..first };
            raw.send(&ack).map(|()| ack)
        };
        let acks = (1024..1024 + EACH).map(handshake).collect::<Result<Vec<_>>>()?;
        anyhow::Ok((raw, acks))
    };
    let clients = in_parallel(["one", "two"], connect).into_iter().collect::<Result<Vec<_>>>()?;
    for (raw, acks) in &clients {
        acks.iter()
            .try_for_each(|ack| raw.send(&Packet { payload: b"!".into(), ..ack.clone() }))?;
    }
    let mut ports = BTreeSet::new();
    for _ in 0..2 * EACH {
        let (mut connection, client) = server.accept()?;
        connection.read_exact(&mut [0])?;
        connection.set_linger(Some(std::time::Duration::ZERO))?;
        ports.insert(client.as_socket().context("no address")?.port());
    }
    assert_eq!(ports.len(), 25_000);
    Ok(())
}

/// Waits for the SYN-ACK to a port, and returns the number that acknowledges it.
fn acknowledgement(raw: &Raw, port: u16) -> Result<u32> {
    loop {
        if let Some(TransportSlice::Tcp(tcp)) =
            SlicedPacket::from_ip(&Raw::first_at(&[raw])?.1)?.transport
            && tcp.destination_port() == port
        {
            return Ok(tcp.sequence_number().wrapping_add(1));
        }
    }
}

#[test]
fn a_port_is_not_used_again_while_the_server_holds_it_in_time_wait() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("snat: {portRange: 40000-40199}"))?;
    let (pod, internet) = (lab.add_pod("node1", "client")?, lab.netns("internet")?);
    let server = internet.enter(|| Ok(TcpListener::bind((INTERNET, PORT))?))?;
    for _ in 0..100 {
        let mut client = pod.netns.enter(|| Ok(TcpStream::connect((INTERNET, PORT))?))?;
        drop(server.accept()?);
        assert_eq!(client.read(&mut [0])?, 0);
    }
    eventually("the server to hold every connection", || {
        let held = lab.sh("internet", "ss --no-header --tcp state time-wait")?;
        ensure!(held.lines().count() == 100, "{held}");
        Ok(())
    })
}

#[test]
fn the_fragments_of_a_reply_arrive_in_any_order() -> Result<()> {
    with_and_without_offloads(&Spec::workers(1), fragments_arrive_in_any_order)
}

pub fn fragments_arrive_in_any_order(lab: &TestLab) -> Result<()> {
    let client = udp_socket(&lab.add_pod("node1", "reassembler")?.netns, 0)?;
    let peer = lab.netns("peer")?;
    let (server, raw) = (udp_socket(&peer, PORT)?, Raw::open(&peer, Family::V4)?);
    client.send_to(b"a long answer, please", (PEER, PORT))?;
    let SocketAddr::V4(borrowed) = receive(&server)?.1 else { bail!("it is not IPv4") };
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    for (id, order) in (1..).zip(orders) {
        let reply = Packet {
            id,
            ..udp((PEER, PORT), ((*borrowed.ip()).into(), borrowed.port())).sized(2500)
        };
        for start in order.map(|index| index * 1000) {
            raw.send(&reply.fragment(start, start + 1000))?;
        }
        let mut buffer = [0; 3000];
        let length = client.recv(&mut buffer).with_context(|| format!("in the order {order:?}"))?;
        assert_eq!(buffer[..length], reply.payload);
    }
    Ok(())
}

#[test]
fn aws_nodes_variable_keeps_a_source_port_where_it_is_free() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).env("AWS_VPC_K8S_CNI_RANDOMIZESNAT", "none"))?;
    let _server = Echo::start(&lab.netns("internet")?, PORT)?;
    let pods = [lab.add_pod("node1", "first")?, lab.add_pod("node1", "second")?];
    for protocol in Protocol::BOTH {
        let open = |pod: &Pod| {
            Connection::open_from(
                &pod.netns,
                SocketAddr::new(pod.ip, 5060),
                protocol,
                (INTERNET, PORT),
            )
        };
        let first = open(&pods[0])?;
        assert_eq!(first.round_trip()?.source.port(), 5060);
        assert_ne!(open(&pods[1])?.round_trip()?.source.port(), 5060);
    }
    Ok(())
}

#[test]
fn an_addresss_next_pod_gets_nothing_that_was_meant_for_the_last() -> Result<()> {
    let spec = Spec::workers(1)
        .env("IP_COOLDOWN_PERIOD", "1")
        .env("MAX_ENI", "1")
        .instance_type("t3.small");
    with_and_without_offloads(&spec, |lab| {
        let [old, _, _] =
            ["old", "filler1", "filler2"].map(|name| lab.add_pod("node1", name).unwrap());
        let rule = format!("-p udp --dport 30000 -j DNAT --to-destination {}:5000", old.ip);
        lab.sh("node1", &format!("iptables -t nat -A PREROUTING {rule}"))?;
        let (server, node_port) =
            (udp_socket(&lab.netns("peer")?, PORT)?, (lab.ip("node1")?, 30_000));
        let socket = udp_socket(&old.netns, 5000)?;
        server.send_to(b"through conntrack", node_port)?;
        assert_eq!(receive(&socket)?.0, "through conntrack");
        let other = udp_socket(&lab.netns("internet")?, PORT)?;
        socket.send_to(b"through SNAT", (INTERNET, PORT))?;
        let (_, borrowed) = receive(&other)?;

        // The rule stays, for another port, so that conntrack stays in the path.
        lab.sh(
            "node1",
            &format!("iptables -t nat -R PREROUTING 1 {}", rule.replace("30000", "30001")),
        )?;
        close_socket(&old.netns, socket)?;
        lab.del_pod("old")?;
        let new = lab.add_pod("node1", "new")?;
        assert_eq!(new.ip, old.ip);
        let socket = udp_socket(&new.netns, 5000)?;
        server.send_to(b"stale", node_port)?;
        other.send_to(b"stale", borrowed)?;
        server.send_to(b"fresh", (new.ip, 5000))?;
        assert_eq!(receive(&socket)?, ("fresh".into(), (PEER, PORT).into()));
        socket.send_to(b"answer", (PEER, PORT))?;
        assert_eq!(receive(&server)?, ("answer".into(), (new.ip, 5000).into()));
        Ok(())
    })
}

#[test]
fn a_reply_crosses_the_node_with_a_ttl_of_two_but_not_of_one_and_errors_reach_the_pod() -> Result<()>
{
    with_and_without_offloads(&Spec::workers(1), |lab| {
        let client = udp_socket(&lab.add_pod("node1", "client")?.netns, 0)?;
        let server = udp_socket(&lab.netns("internet")?, PORT)?;
        client.connect((INTERNET, PORT))?;
        client.send(b"token, please")?;
        let (_, borrowed) = receive(&server)?;
        for ttl in [1, 2] {
            server.set_ttl(ttl)?;
            server.send_to(format!("TTL {ttl}").as_bytes(), borrowed)?;
        }
        assert_eq!(receive(&client)?.0, "TTL 2");
        assert_eq!(Pins::of(lab, "node1")?.drops(DropReason::TTL_EXPIRED)?, 1);

        close_socket(&lab.netns("internet")?, server)?;
        client.send(b"anybody there?")?;
        assert_eq!(client.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        Ok(())
    })
}
