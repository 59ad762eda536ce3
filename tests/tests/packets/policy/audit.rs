//! Policies that are only audited, beside others that are enforced.

use podlane_abi::wide::Tuple;
use podlane_tests::packet::*;
use serde_json::json;

use super::Guarded;
use super::dns::allowing;
use super::world::World;
use crate::node::*;

impl Guarded {
    /// The connections that the audit has reported, each from its client to its server.
    pub(super) fn audited(&mut self) -> Vec<[Tuple; 2]> {
        let audited = self.denials().into_iter().filter(|(_, it)| it.cause.is_audit != 0);
        audited.map(|(key, denial)| [key.tuple, denial.connection]).collect()
    }
}

fn auditing(mut world: World) -> World {
    world.audited = ["p0".into()].into();
    world
}

#[test]
fn an_open_connection_is_reported_once_and_from_its_client_whichever_end_sends_first() {
    for (client, server_sends_first) in [(A, false), (A, true), (REMOTE, false), (REMOTE, true)] {
        let mut guarded = Guarded::new(&World::with(&[]));
        let opening = syn((client, 40_000), (B, 5432));
        let (data, reply) = (opening.reply().reply(), opening.reply().flags(ACK));
        assert!([&opening, &opening.reply(), &data].into_iter().all(|it| guarded.lets_in(it)));
        let deny_all = json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]});
        guarded.follow(&auditing(World::with(&[deny_all])));
        let packets = if server_sends_first { [&reply, &data] } else { [&data, &reply] };
        assert!(packets.into_iter().all(|it| guarded.lets_in(it)));
        let forward = Tuple { src: client, dst: B, src_port: 40_000, dst_port: 5432 };
        assert_eq!(guarded.audited(), [[forward; 2]], "{client}, {server_sends_first}");

        let allow_all = json!({"podSelector": {}, "ingress": [{}], "egress": [{}]});
        guarded.follow(&auditing(World::with(&[allow_all])));
        assert!(guarded.lets_in(packets[0]));
        assert!(guarded.audited().is_empty(), "the policy allows it by now");
    }
}

#[test]
fn an_audited_policy_allows_nothing_and_does_not_lift_strict() {
    let allow_all = json!({"podSelector": {}, "ingress": [{}], "egress": [{}]});
    let isolated = World::with(&[allow_all.clone(), json!({"podSelector": {}})]);
    for world in [isolated, World { is_strict: true, ..World::with(&[allow_all]) }] {
        let mut guarded = Guarded::new(&auditing(world.clone()));
        assert!(!guarded.lets_in(&syn((A, 1), (B, 80))));
        guarded.follow(&world);
        assert!(guarded.lets_in(&syn((A, 1), (B, 80))), "once it is enforced");
    }
}

#[test]
fn a_connection_by_an_audited_name_is_not_reported_and_survives_the_enforcement() {
    let mut guarded = Guarded::new(&auditing(allowing(&["a.test"])));
    guarded.look_up(A, "a.test", &[INTERNET]);
    let opening = syn((A, 40_000), (INTERNET, 443));
    let reply = guarded.node.masquerades(FROM_A, &opening).reply();
    assert!(guarded.lets_in(&reply) && guarded.audited().is_empty());
    assert!(guarded.connects(B, INTERNET) && guarded.audited().len() == 1);
    guarded.forget_lookups();
    guarded.follow(&allowing(&["a.test"]));
    assert!(guarded.lets_in(&opening.reply().reply()));
    assert!(!guarded.lets_in(&syn((B, 1), (INTERNET, 443))));
}
