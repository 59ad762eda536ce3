//! Seeded random firewalls, each on a podlane node and on a node with aws-node's rules.
//!
//! The two must agree on who connects, on the address that the server sees, and on which of the
//! connections that were open survive.

use std::fmt::Debug;
use std::io::{Read, Write};
use std::time::Duration;

use fastrand::Rng;
use podlane_tests::{Connection, Context, Family, Protocol, Result, ensure, in_parallel, wait_for};

use crate::pair::{NOTICE, Pair};
use crate::random_rules::Firewall;
use crate::site::{LIMIT, Site};

const FIREWALLS: u64 = 12;

const PATHS: [&str; 12] = [
    "client > server",
    "client > neighbour",
    "client > peer",
    "client > node:8080",
    "second > neighbour",
    "second > peer",
    "second > server",
    "neighbour > second",
    "peer > second",
    "peer > server",
    "peer > node:8080",
    "peer > node:8081",
];

fn cases() -> impl Iterator<Item = (&'static str, Protocol)> {
    PATHS.into_iter().flat_map(|path| Protocol::BOTH.map(|protocol| (path, protocol)))
}

/// Opens a connection on each path, and makes a round trip.
fn open_all(site: &Site) -> Result<Vec<Connection>> {
    let open = |(path, protocol)| {
        let (client, server) = site.ends(path);
        let connection =
            Connection::open(site.netns(client), protocol, (server.ip(), server.port()))?;
        connection.round_trip().context(path)?;
        Ok(connection)
    };
    cases().map(open).collect()
}

fn survives(connection: &Connection, limit: Duration) -> bool {
    let mut socket = &connection.socket;
    socket.set_read_timeout(Some(limit)).expect("the limit is not zero");
    socket.write(b"?").is_ok() && socket.read(&mut [0; 200]).is_ok_and(|length| length > 0)
}

/// Waits until `observe` says the same of each case on both nodes, and checks that this lasts. It is
/// given a node, a case and a time limit, and returns `silent` if no answer comes within that limit.
fn await_agreement<T: PartialEq + Send + Sync + Debug>(
    what: &str,
    silent: &T,
    observe: impl Fn(usize, usize, Duration) -> T + Sync,
) -> Result<()> {
    let look = |agreed: &[Vec<T>]| {
        let earlier = |case: usize| agreed.get(case).map(|both| &both[0]);
        let seen = in_parallel(0..cases().count(), |case| {
            // An answer that has come once must come again, however busy the machine is.
            let limit = if earlier(case).is_some_and(|it| it != silent) { NOTICE } else { LIMIT };
            in_parallel([0, 1], |site| observe(site, case, limit))
        });
        let wrong = cases().zip(&seen).enumerate().filter_map(|(index, (case, both))| {
            let (theirs, ours) = (&both[0], &both[1]);
            (ours != theirs && Some(ours) != earlier(index))
                .then(|| format!("{case:?}: {theirs:?} under aws-node, and {ours:?} here"))
        });
        let wrong: Vec<_> = wrong.collect();
        ensure!(wrong.is_empty(), wrong.join("\n"));
        Ok(seen)
    };
    let agreed = wait_for(what, NOTICE, || look(&[]))?;
    look(&agreed).map(drop).with_context(|| format!("after the wait for {what}"))
}

/// Applies a firewall that pods may meet to both nodes, and compares them.
pub fn compare(pair: &Pair, apply: impl FnOnce() -> Result<()>) -> Result<()> {
    let open = [open_all(&pair.theirs)?, open_all(&pair.ours)?];
    apply()?;
    pair.await_stack()?;
    await_agreement("the same connections to survive", &false, |site, case, limit| {
        survives(&open[site][case], limit)
    })?;
    let cases: Vec<_> = cases().collect();
    await_agreement("new connections to end alike", &"dropped".to_owned(), |site, case, limit| {
        pair.sites()[site].outcome_within(limit, cases[case].0, cases[case].1)
    })
}

fn nodes_agree(family: Family) -> Result<()> {
    let pair = Pair::with_second_enis(family)?;
    for seed in 0..FIREWALLS {
        let firewall = Firewall::random(family, &mut Rng::with_seed(seed + family.pick(0, 1000)));
        compare(&pair, || pair.sh(&firewall.apply))
            .with_context(|| format!("the seed {seed} gives:\n{}", firewall.apply))?;
        pair.sh(&firewall.undo)?;
        pair.await_fast_path_flag(true)?;
    }
    Ok(())
}

#[test]
fn random_firewalls_end_alike_in_ipv4() -> Result<()> {
    nodes_agree(Family::V4)
}

#[test]
fn random_firewalls_end_alike_in_ipv6() -> Result<()> {
    nodes_agree(Family::V6)
}
