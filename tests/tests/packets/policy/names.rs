//! What a look-up opens, for whom and for how long.

use std::net::IpAddr;

use podlane_abi::{Lookup, NameFinding, protocol};
use podlane_policy::{Backends, DnsService, TargetPort};
use podlane_tests::{Family, packet::*};
use serde_json::json;

use super::Guarded;
use super::dns::{GRACE, RESOLVER, TTL, address, alias, allowing, answer, query};
use super::world::World;
use crate::FAMILY;
use crate::node::*;

const OTHER_HOST: IpAddr = ip(203, 0, 113, 20);

#[test]
fn an_answer_opens_its_address_for_the_pod_that_asked_and_on_the_rules_ports() {
    let mut guarded = Guarded::new(&allowing(&["api.example.com"]));
    let call = |client, port| syn((client, 1), (INTERNET, port));
    assert_eq!(guarded.finding(&call(A, 443)), NameFinding::NEVER_ASKED);
    guarded.look_up(A, "api.example.com", &[INTERNET]);
    assert!(guarded.connects(A, INTERNET) && !guarded.connects(A, OTHER_HOST));
    assert_eq!(guarded.finding(&call(B, 443)), NameFinding::NEVER_ASKED);
    assert_eq!(guarded.finding(&call(A, 80)), NameFinding::OTHER_NAME);
}

#[test]
fn a_wildcard_matches_whole_labels_before_it_in_any_case() {
    for (asked, is_open) in [
        ("Exact.EXAMPLE.com", true),
        ("a.exact.example.com", false),
        ("a.wild.example.com", true),
        ("_A.b.c.d.e.f.g.h.i.j.WILD.example.com", true),
        ("wild.example.com", false),
        ("awild.example.com", false),
        ("a.wild.example.com.evil.test", false),
    ] {
        let mut guarded = Guarded::new(&allowing(&["exact.example.com.", "*.Wild.example.com"]));
        guarded.look_up(A, asked, &[INTERNET]);
        assert_eq!(guarded.connects(A, INTERNET), is_open, "{asked}");
    }
}

#[test]
fn every_name_of_a_chain_of_aliases_counts_and_no_record_beside_it_does() {
    for (allowed, is_open) in
        [("first.test", true), ("*.cdn.test", true), ("last.test", true), ("other.test", false)]
    {
        let (mut guarded, query) = (Guarded::new(&allowing(&[allowed])), query("first.test"));
        let records = [
            address("last.test", INTERNET),
            alias("edge.cdn.test", "last.test"),
            address("other.test", OTHER_HOST),
            alias("first.test", "edge.cdn.test"),
        ];
        guarded.exchange(A, &query, &answer(&query, records));
        assert_eq!(
            [INTERNET, OTHER_HOST].map(|it| guarded.connects(A, it)),
            [is_open, false],
            "{allowed}"
        );
    }
}

#[test]
fn each_address_expires_by_its_own_ttl_and_the_grace() {
    let (mut guarded, query) = (Guarded::new(&allowing(&["a.test"])), query("a.test"));
    let mut lasting = address("a.test", OTHER_HOST);
    lasting.ttl = 3600;
    guarded.exchange(A, &query, &answer(&query, [address("a.test", INTERNET), lasting]));
    guarded.age_lookups(A, TTL + 1);
    assert!(guarded.connects(A, INTERNET), "the grace has not run out");
    guarded.age_lookups(A, GRACE);
    assert_eq!(guarded.finding(&syn((A, 1), (INTERNET, 443))), NameFinding::EXPIRED);
    assert!(guarded.connects(A, OTHER_HOST));
    guarded.look_up(A, "a.test", &[INTERNET]);
    assert!(guarded.lets_pass(&syn((A, 1), (INTERNET, 443))));
}

#[test]
fn an_open_connection_outlasts_its_grant_and_unrelated_changes_but_not_its_rule() {
    let mut guarded = Guarded::new(&allowing(&["a.test"]));
    guarded.look_up(A, "a.test", &[INTERNET]);
    let opening = syn((A, 40_000), (INTERNET, 443));
    let reply = guarded.node.masquerades(FROM_A, &opening).reply();
    let data = opening.reply().reply();
    assert!(guarded.lets_in(&reply) && guarded.lets_in(&data));
    guarded.age_lookups(A, 1000);
    guarded.follow(&allowing(&["a.test", "b.test"]));
    assert!(guarded.lets_in(&data), "after the grant has expired");
    guarded.forget_lookups();
    for packet in [&data, &reply.flags(ACK)] {
        guarded.follow(&allowing(&["a.test", &format!("{}.test", packet.src.1)]));
        assert!(guarded.lets_in(packet), "after the look-up has given way");
    }
    guarded.follow(&allowing(&["b.test"]));
    assert!(!guarded.lets_in(&data));
}

#[test]
fn a_name_leads_neither_to_a_neighbour_nor_to_the_instances_services() {
    let services = FAMILY.pick("169.254.170.23", "fd00:ec2::23").parse().unwrap();
    let mut guarded = Guarded::new(&allowing(&["a.test"]));
    guarded.look_up(A, "a.test", &[B, services, INTERNET]);
    assert_eq!([B, services, INTERNET].map(|it| guarded.connects(A, it)), [false, false, true]);
}

/// No other node takes part here, just as if that node's agent were down and did not know the client.
#[test]
fn a_name_leads_to_no_pod_of_another_node_for_as_long_as_that_pod_has_the_address() {
    let (with_pod, mut without_pod) = (allowing(&["a.test"]), allowing(&["a.test"]));
    without_pod.pods.retain(|pod| pod.address != REMOTE);
    let mut guarded = Guarded::new(&with_pod);
    guarded.look_up(A, "a.test", &[REMOTE]);
    let steps = [(&with_pod, false), (&without_pod, true), (&with_pod, false)];
    for ((world, is_open), port) in steps.into_iter().zip(40_000..) {
        guarded.follow(world);
        assert_eq!(guarded.lets_pass(&syn((A, port), (REMOTE, 443))), is_open, "from {port}");
    }
}

#[test]
fn a_pod_that_looks_up_ever_more_addresses_loses_only_its_own_oldest() {
    let mut guarded = Guarded::new(&allowing(&["*.s3.test"]));
    guarded.look_up(B, "b.s3.test", &[INTERNET]);
    let hosts: Vec<_> =
        (0..Lookup::MOST + 1000).map(|number| after(ip(10, 0, 128, 0), number)).collect();
    for batch in hosts.chunks(100) {
        guarded.look_up(A, "a.s3.test", batch);
    }
    assert!(guarded.lookups(A).into_keys().eq(hosts[1000..].iter().copied()));
    assert!(!guarded.connects(A, hosts[999]) && guarded.connects(A, hosts[1000]));
    guarded.look_up(B, "b.s3.test", &hosts[..100]);
    assert!(guarded.connects(B, INTERNET) && guarded.connects(B, hosts[0]));
}

#[test]
fn the_answers_to_a_pod_without_names_in_its_rules_are_not_read() {
    let mut world = allowing(&["a.test"]);
    world.policies[0].spec["podSelector"] = json!({"matchLabels": {"name": "a"}});
    let mut guarded = Guarded::new(&world);
    assert_eq!(guarded.count_answers(|it| it.look_up(B, "a.test", &[INTERNET])), [0; 4]);
}

#[test]
fn an_answer_in_one_family_opens_an_address_of_the_other() {
    let other = FAMILY.pick(Family::V6, Family::V4).twin(podlane_tests::ipv4(203, 0, 113, 10));
    let mut guarded = Guarded::new(&allowing(&["a.test"]));
    guarded.look_up(A, "a.test", &[other]);
    assert_eq!(guarded.lookups(A).into_keys().collect::<Vec<_>>(), [other]);
}

/// The pod `remote` is the resolver's backend, and serves DNS on the port 5353.
#[test]
fn a_block_of_a_resolvers_cluster_ip_allows_its_dns_port_and_nothing_else() {
    let anywhere_else =
        json!({"cidr": FAMILY.pick("0.0.0.0/0", "::/0"), "except": [range("10.0.0.0/16")]});
    for (block, ports, reaches) in [
        (json!({"cidr": range("172.20.0.10/32")}), json!([{"protocol": "UDP", "port": 53}]), true),
        (anywhere_else.clone(), json!([]), true),
        (anywhere_else, json!([{"protocol": "UDP", "port": 5353}]), false),
        (json!({"cidr": range("172.20.0.11/32")}), json!([]), false),
    ] {
        let rules = json!([{"to": [{"ipBlock": block}], "ports": ports}]);
        let mut world =
            World::with(&[json!({"podSelector": {"matchLabels": {"name": "a"}}, "egress": rules})]);
        let mut guarded = Guarded::new(&world);
        for (port, backend) in
            [(53, (REMOTE, 5353)), (54, (REMOTE, 9153)), (55, (RESOLVER.0, 5353))]
        {
            guarded.node.serve((SERVICE, port), &[backend], podlane_abi::Frontend::default());
        }
        assert!(!guarded.lets_in(&udp((A, 1), (SERVICE, 53))), "it is not trusted yet");
        let labels = [("name".into(), "remote".into())].into();
        world.dns_services = vec![DnsService {
            cluster_ips: vec![SERVICE],
            backends: Backends::Selected { namespace: "x".into(), labels },
            targets: vec![(protocol::UDP, TargetPort::Number(5353))],
        }];
        guarded.follow(&world);
        let found = [53, 54, 55].map(|port| guarded.lets_in(&udp((A, 2), (SERVICE, port))));
        assert_eq!(found, [reaches, false, false], "{rules}");
        world.dns_services.clear();
        guarded.follow(&world);
        assert!(!guarded.lets_in(&udp((A, 3), (SERVICE, 53))), "it is trusted no longer");
    }
}
