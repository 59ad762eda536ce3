//! Protocols whose second connection a conntrack helper lets through.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use podlane_tests::packet::octets;
use podlane_tests::{Context, Family, Result, ensure};

use crate::pair::Pair;
use crate::site::Site;

const LIMIT: Duration = Duration::from_secs(10);

/// Only the first connection of each protocol is allowed by its port.
const FIREWALL: &str = "
    iptables -t raw -A PREROUTING -p tcp --dport 21 -j CT --helper ftp
    iptables -t raw -A PREROUTING -p udp --dport 69 -j CT --helper tftp
    iptables -A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
    iptables -A FORWARD -p tcp -m multiport --dports 7,21 -j ACCEPT
    iptables -A FORWARD -p udp -m multiport --dports 7,69 -j ACCEPT
    iptables -A FORWARD -j DROP";

fn say(mut speaker: &TcpStream, line: &str, listener: &TcpStream) -> Result<String> {
    speaker.write_all(format!("{line}\r\n").as_bytes())?;
    listener.set_read_timeout(Some(LIMIT))?;
    BufReader::new(listener).lines().next().context("the connection has ended")?.map_err(Into::into)
}

/// Opens FTP's data connection to where the control connection has said.
fn ftp(site: &Site, server: &str, is_passive: bool) -> Result<()> {
    let listen =
        |host, port| site.netns(host).enter(|| Ok(TcpListener::bind((site.ip(host), port))?));
    let connect = |host, to| site.netns(host).enter(|| Ok(TcpStream::connect_timeout(&to, LIMIT)?));
    let control = listen(server, 21)?;
    let client = connect("client", control.local_addr()?)?;
    let (accepted, _) = control.accept()?;
    say(&accepted, "220 Hello", &client)?;
    say(&client, "USER anonymous", &accepted)?;
    let (waiting, opening) = if is_passive { (server, "client") } else { ("client", server) };
    let data = listen(waiting, 0)?;
    let bytes = [&octets(site.ip(waiting))[..], &data.local_addr()?.port().to_be_bytes()].concat();
    let place = bytes.iter().map(u8::to_string).collect::<Vec<_>>().join(",");
    let heard = if is_passive {
        say(&accepted, &format!("227 Entering Passive Mode ({place})"), &client)?
    } else {
        say(&client, &format!("PORT {place}"), &accepted)?
    };
    let numbers = heard.split(|c: char| !c.is_ascii_digit()).filter_map(|word| word.parse().ok());
    let numbers: Vec<u8> = numbers.collect();
    let &[a, b, c, d, high, low] = numbers.last_chunk().context("no address was heard")?;
    let opened =
        connect(opening, SocketAddr::from(([a, b, c, d], u16::from_be_bytes([high, low]))))?;
    ensure!(say(&opened, "a file", &data.accept()?.0)? == "a file");
    Ok(())
}

/// A TFTP server answers from a new port.
fn tftp(site: &Site, server: &str) -> Result<()> {
    let bind = |host, port| {
        let socket = site.netns(host).enter(|| Ok(UdpSocket::bind((Family::V4.any(), port))?))?;
        socket.set_read_timeout(Some(LIMIT))?;
        anyhow::Ok(socket)
    };
    let (client, requests, transfer) = (bind("client", 0)?, bind(server, 69)?, bind(server, 0)?);
    client.send_to(b"\0\x01file\0octet\0", (site.ip(server), 69))?;
    let (_, seen) = requests.recv_from(&mut [0; 64])?;
    transfer.send_to(b"\0\x03\0\x01data", seen)?;
    let (_, sender) = client.recv_from(&mut [0; 64]).context("no data came")?;
    client.send_to(b"\0\x04\0\x01", sender)?;
    let (_, acknowledger) = transfer.recv_from(&mut [0; 64]).context("no acknowledgement came")?;
    ensure!(acknowledger == seen, "the request came from {seen}, and the rest from {acknowledger}");
    Ok(())
}

#[test]
fn ftp_and_tftp_pass_a_firewall_that_relies_on_their_helpers() -> Result<()> {
    let pair = Pair::up("{}")?;
    pair.sh(FIREWALL)?;
    pair.expect(&[("client > peer:9", "dropped")])?;
    for site in pair.sites() {
        for server in ["neighbour", "peer"] {
            let case = || format!("from {} to {server}", site.node);
            ftp(site, server, true).with_context(case)?;
            ftp(site, server, false).with_context(case).context("active FTP")?;
            tftp(site, server).with_context(case)?;
        }
    }
    Ok(())
}
