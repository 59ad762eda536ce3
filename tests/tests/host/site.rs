//! One node with its pods, and a description of how a connection there ends.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use podlane_tests::{
    Context, Echo, Family, Netns, Pod, PodSpec, Protocol, Result, TestLab, ensure, ipv4,
};

pub const PORT: u16 = 7;
/// It leads to the pod `server`.
pub const HOST_PORT: u16 = 8080;
/// A connection that has no answer by then counts as dropped.
pub const LIMIT: Duration = Duration::from_millis(700);

/// Its hosts are `node`, the pods `client` and `server`, `guest`, which is a namespace on the node
/// with no link yet, and those that every site shares: `neighbour`, `peer` and `internet`.
pub struct Site {
    pub node: &'static str,
    hosts: BTreeMap<&'static str, (IpAddr, Netns)>,
    /// Defines the shell variables that a set-up may use.
    variables: String,
    echoes: Vec<Echo>,
}

impl Site {
    pub fn new(
        lab: &TestLab,
        (node, family): (&'static str, Family),
        add_pod: impl Fn(PodSpec) -> Result<Pod>,
    ) -> Result<Self> {
        let spec = |role| PodSpec::from(&format!("{node}-{role}"));
        let server = spec("server").host_port("tcp", HOST_PORT, PORT);
        let server = add_pod(server.host_port("udp", HOST_PORT, PORT))?;
        let (client, guest) = (add_pod(spec("client"))?, lab.add_sandbox(node, spec("guest"))?);
        let eni = lab.node(node)?.enis[0].link.clone().context("the node has no link")?;
        let mut variables = vec![format!("ENI={eni} GUEST_NETNS={}", guest.name)];
        let mut hosts = BTreeMap::from([
            ("client", (client.ip, client.netns)),
            ("server", (server.ip, server.netns)),
            ("guest", (family.twin(ipv4(172, 31, 0, 2)), guest.netns)),
        ]);
        for (name, target) in
            [("node", node), ("neighbour", "node3"), ("peer", "peer"), ("internet", "internet")]
        {
            hosts.insert(name, (lab.ip_in(family, target)?, lab.netns(target)?));
        }
        variables
            .extend(hosts.iter().map(|(name, (ip, _))| format!("{}={ip}", name.to_uppercase())));
        let echoes = ["client", "server", "guest", "node"].map(|name| {
            let (ip, netns) = &hosts[name];
            let address = if name == "node" { *ip } else { family.any() };
            Echo::named(name, netns, (address, PORT))
        });
        // Without this, the kernel's limit on ICMP errors would make a refusal look like a drop.
        lab.netns(node)?.set_sysctl("ipv4/icmp_ratemask", "0")?;
        lab.netns(node)?.set_sysctl("ipv6/icmp/ratemask", "\n")?;
        let echoes = echoes.into_iter().collect::<Result<_>>()?;
        Ok(Self { node, hosts, variables: variables.join(" "), echoes })
    }

    /// Adds the pod `second`, which `add_pod` puts on another ENI than the primary if the family has
    /// pods there. The port after [`HOST_PORT`] leads to it.
    pub fn add_second(
        &mut self,
        lab: &TestLab,
        add_pod: impl FnOnce(PodSpec) -> Result<Pod>,
    ) -> Result<()> {
        let spec = PodSpec::from(&format!("{}-second", self.node));
        let pod = add_pod(spec.host_port("tcp", HOST_PORT + 1, PORT).host_port(
            "udp",
            HOST_PORT + 1,
            PORT,
        ))?;
        let node = lab.node(self.node)?;
        let eni = node.eni_of(pod.ip).filter(|eni| eni.device_index != Some(0));
        ensure!(eni.is_some() == pod.ip.is_ipv4(), "{} is on the wrong ENI", pod.ip);
        let link = eni.and_then(|eni| eni.link.as_deref()).unwrap_or("none");
        self.variables = format!("{} SECOND={} SECOND_ENI={link}", self.variables, pod.ip);
        self.echoes.push(Echo::named("second", &pod.netns, (pod.ip, PORT))?);
        self.hosts
            .extend(eni.map(|eni| ("second ENI", (eni.primary_ip, self.netns("node").clone()))));
        self.hosts.insert("second", (pod.ip, pod.netns));
        Ok(())
    }

    pub fn netns(&self, host: &str) -> &Netns {
        &self.hosts[host].1
    }

    /// `host` is a name or an address.
    pub fn ip(&self, host: &str) -> IpAddr {
        host.parse().unwrap_or_else(|_| self.hosts[host].0)
    }

    /// Runs a script on the node. It has each host's address in a variable such as `$CLIENT`.
    pub fn sh(&self, lab: &TestLab, script: &str) -> Result<String> {
        lab.sh(self.node, &format!("{}\n{script}", self.variables))
    }

    /// The client's name and the server's address. `path` is like `client > peer`, or like `peer > node:8080`.
    pub fn ends<'a>(&self, path: &'a str) -> (&'a str, SocketAddr) {
        let (from, to) = path.split_once(" > ").expect("a path has two ends");
        let (host, port) =
            to.split_once(':').map_or((to, PORT), |(host, port)| (host, port.parse().unwrap()));
        (from, (self.ip(host), port).into())
    }

    pub fn name_of(&self, address: IpAddr) -> String {
        let host = self.hosts.iter().find(|(_, host)| host.0 == address);
        host.map_or(address.to_string(), |(&name, _)| name.to_owned())
    }

    /// How a connection on a path ends. The server may take up to `limit` to greet.
    pub fn outcome_within(&self, limit: Duration, path: &str, protocol: Protocol) -> String {
        let (client, server) = self.ends(path);
        match greeting_within(limit, self.netns(client), protocol, server) {
            Ok((source, server)) => format!("{server} saw {}", self.name_of(source)),
            Err(error) => failure(&error),
        }
    }
}

pub fn failure(error: &anyhow::Error) -> String {
    match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::ConnectionRefused) => "refused".into(),
        Some(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => "unreachable".into(),
        Some(ErrorKind::TimedOut | ErrorKind::WouldBlock) => "dropped".into(),
        _ => format!("{error:#}"),
    }
}

/// The source address that an echo server sees, and that server's name.
pub fn greeting(from: &Netns, protocol: Protocol, to: SocketAddr) -> Result<(IpAddr, String)> {
    greeting_within(LIMIT, from, protocol, to)
}

/// TCP's handshake needs no thread of the server, and gets too little time for a second SYN.
fn greeting_within(
    limit: Duration,
    from: &Netns,
    protocol: Protocol,
    to: SocketAddr,
) -> Result<(IpAddr, String)> {
    let mut line = String::new();
    if protocol == Protocol::Tcp {
        let stream = from.enter(|| Ok(TcpStream::connect_timeout(&to, LIMIT)?))?;
        stream.set_read_timeout(Some(limit))?;
        BufReader::new(stream).read_line(&mut line)?;
    } else {
        let socket = from.enter(|| Ok(UdpSocket::bind((Family::of(to.ip()).any(), 0))?))?;
        let socket = socket2::Socket::from(socket);
        report_all_errors(&socket)?;
        socket.set_read_timeout(Some(limit))?;
        socket.connect(&to.into())?;
        socket.send(b"\n")?;
        let mut datagram = [0; 100];
        let length = (&socket).read(&mut datagram)?;
        line = String::from_utf8_lossy(&datagram[..length]).into();
    }
    let (source, server) = line.trim_end().split_once(' ').context("there was no greeting")?;
    Ok((source.parse::<SocketAddr>()?.ip(), server.into()))
}

/// Without `IP_RECVERR`, a UDP socket is not told that a host or a network is unreachable.
#[allow(unsafe_code)]
fn report_all_errors(socket: &socket2::Socket) -> io::Result<()> {
    let (descriptor, on) = (std::os::fd::AsRawFd::as_raw_fd(socket), 1_i32);
    // SAFETY: the option takes an `int`, and this is one.
    let result = unsafe {
        libc::setsockopt(descriptor, libc::SOL_IP, libc::IP_RECVERR, (&raw const on).cast(), 4)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
