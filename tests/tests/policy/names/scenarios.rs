//! What has gone wrong in other network plugins' rules with domain names.

use std::fmt::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::thread::sleep;
use std::time::Duration;

use podlane_tests::{Connection, Context, Family, Protocol, Result, ZONE_NAME, ensure, snmp};
use serde_json::json;

use super::{
    Client, Host, LONG_TTL, PORT, allow_open_domain, dns_rule, egress, name_rule, open_domain,
    run_with_resolver,
};
use crate::probe::{await_calls, check_calls};
use crate::site::Site;

/// Each of 50 addresses has a name in each of 20 domains, and each domain opens a port of its own. So every
/// connection needs the look-up just before it. bash asks through glibc, and connects in the same process.
pub fn no_first_packet_is_lost_after_a_thousand_lookups(site: &Site) -> Result<()> {
    let (hosts, peer) = (Host::several::<50>(site)?, site.lab.netns("peer")?);
    let (mut zone, mut script, mut listeners) = (String::new(), String::new(), Vec::new());
    let mut rules = vec![dns_rule(site.cluster.dns_address())];
    for port in 5000..5020 {
        let domain = format!("port{port}");
        let to = json!([{"domainNames": [format!("*.{domain}.{ZONE_NAME}")]}]);
        rules.push(json!({"to": to, "ports": [{"port": port}]}));
        listeners.push(peer.enter(|| Ok(TcpListener::bind((Family::V4.any(), port))?))?);
        for host in &hosts {
            zone += &host.records(&domain);
            writeln!(script, ": <>/dev/tcp/{}/{port}", host.name(&domain))?;
        }
    }
    site.cluster.set_zone(&zone)?;
    site.set_policies(&[egress(&rules)])?;
    let netns = &site.get("xa").netns;
    let count = || -> Result<_> {
        Ok([snmp(netns, "Tcp", "ActiveOpens")?, snmp(netns, "Tcp", "RetransSegs")?])
    };
    let [opened, repeated] = count()?;
    let asker = ("xa", site.cluster.dns_address());
    run_with_resolver(site, asker, &format!("timeout 120 bash -ec '{script}'"))?;
    ensure!(count()? == [opened + 1000, repeated], "{:?}, from {opened} and {repeated}", count()?);
    Ok(())
}

/// Lines of the zone that give a name addresses which nobody has, from the number `first` on.
fn filler(name: &str, first: u32, count: u32) -> String {
    let address = |number| Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number);
    let lines = (first..first + count).map(|it| format!("{name}. {LONG_TTL} A {}", address(it)));
    lines.collect::<Vec<_>>().join("\n") + "\n"
}

/// The host's address is the last of 200, so a truncated answer does not have it. busybox cannot ask again by TCP.
pub fn large_answers_count_over_edns_and_after_truncation(site: &Site) -> Result<()> {
    let clients = [Client::Dig("+bufsize=4096 +ignore"), Client::Dig("+noedns"), Client::Glibc];
    let hosts = Host::several::<3>(site)?;
    let records = |host: &Host| filler(&host.name("open"), 0, 199) + &host.records("open");
    site.cluster.set_zone(&hosts.iter().map(records).collect::<String>())?;
    allow_open_domain(site)?;
    for (client, host) in clients.into_iter().zip(&hosts) {
        for pod in ["xa", "xb"] {
            let truncated =
                Client::Dig("+noedns +ignore").look_up(site, pod, &host.name("open"), host);
            ensure!(truncated.is_err(), "the answer has not been truncated");
            check_calls(&[host.called_by(site, pod, false)])?;
            client.look_up(site, pod, &host.name("open"), host)?;
            check_calls(&[host.called_by(site, pod, true)])
                .with_context(|| format!("{client:?}"))?;
        }
    }
    Ok(())
}

/// One message holds about 4,000 addresses, so the name changes its addresses once, as S3's names do all the time.
pub fn five_thousand_addresses_of_one_name_harm_no_other_pod(site: &Site) -> Result<()> {
    let [first, second, third, fourth, neighbours, later] = Host::several(site)?;
    let name = format!("bucket.open.{ZONE_NAME}");
    allow_open_domain(site)?;
    for (number, client, ends) in
        [(0, Client::Glibc, [&first, &second]), (1, Client::Dig("+tcp"), [&third, &fourth])]
    {
        let [head, tail] = ends.map(|host| host.records_of(&name, LONG_TTL));
        let others = neighbours.records("open") + &later.records("open");
        site.cluster
            .set_zone(&[head, filler(&name, 2500 * number, 2498), tail, others].concat())?;
        if number == 0 {
            Client::Busybox.look_up(site, "xc", &neighbours.name("open"), &neighbours)?;
        }
        client.look_up(site, "xa", &name, ends[1])?;
    }
    Client::Busybox.look_up(site, "xc", &later.name("open"), &later)?;
    check_calls(&[&first, &second, &third, &fourth].map(|host| host.called_by(site, "xa", true)))?;
    check_calls(&[&neighbours, &later].map(|host| host.called_by(site, "xc", true)))
}

pub fn each_address_expires_after_its_own_ttl_and_the_grace(site: &Site) -> Result<()> {
    site.install(&json!({"policy": {"dnsGraceSeconds": 20}}))?;
    let ([old, new], name) = (Host::several(site)?, format!("moving.open.{ZONE_NAME}"));
    let askers = [("xa", Client::Glibc), ("xb", Client::Busybox), ("xc", Client::Dig("+notcp"))];
    allow_open_domain(site)?;
    site.cluster.set_zone(&old.records_of(&name, 1))?;
    askers.iter().try_for_each(|(pod, client)| client.look_up(site, pod, &name, &old))?;
    sleep(Duration::from_secs(3));
    check_calls(&askers.map(|(pod, _)| old.called_by(site, pod, true))).context("after the TTL")?;
    let connection = Connection::open(&site.get("xa").netns, Protocol::Tcp, (old.address, PORT))?;

    site.cluster.set_zone(&new.records_of(&name, LONG_TTL))?;
    askers.iter().try_for_each(|(pod, client)| client.look_up(site, pod, &name, &new))?;
    let calls =
        askers.map(|(pod, _)| [old.called_by(site, pod, false), new.called_by(site, pod, true)]);
    await_calls(&calls.concat()).context("after the grace")?;
    let flows = site.cluster.run("podlane flows --pod x/xb")?;
    let is_explained =
        |line: &str| line.contains(&name) && line.contains("too long ago, and it expired at");
    ensure!(flows.lines().any(is_explained), "{flows}");

    // A change of the rules has every open connection judged again.
    let rules =
        [dns_rule(site.cluster.dns_address()), name_rule(&[open_domain(), "a.test".into()])];
    site.set_policies(&[egress(&rules)])?;
    connection.round_trip().context("after its grant has expired").map(drop)
}
