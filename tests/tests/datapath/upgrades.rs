//! Other programs, another table size and another layout, under traffic.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aya::programs::ProgramInfo;
use aya::programs::links::{FdLink, PinnedLink};
use podlane_tests::{
    Connection, Echo, Family, INTERNET, Pins, Pod, Protocol, Result, Run, Spec, Stream, TestLab,
    bin_dir, ensure, eventually, object_in, section_in,
};

use crate::{PORT, await_agent, is_seen_as, patient_lab};

/// Runs `change` while connections are busy or idle on every path, and checks that none noticed.
fn under_traffic(change: impl FnOnce(&TestLab, &Pod) -> Result<()>) -> Result<()> {
    let lab = patient_lab(Spec::workers(1))?;
    let (client, server) = (lab.add_pod("node1", "client")?, lab.add_pod("node1", "server")?);
    let _servers = [&lab.netns("internet")?, &server.netns].map(|at| Echo::start(at, PORT));
    let (mut streams, mut idle) = (vec![], vec![]);
    for (from, to) in
        [(&client.netns, INTERNET), (&client.netns, server.ip), (&lab.netns("peer")?, server.ip)]
    {
        for protocol in Protocol::BOTH {
            streams.push(Stream::start(from, protocol, (to, PORT))?);
        }
        idle.push(Connection::open(from, Protocol::Tcp, (to, PORT))?);
    }
    change(&lab, &client)?;
    streams.into_iter().try_for_each(|stream| stream.finish().map(drop))?;
    idle.iter().try_for_each(|connection| connection.round_trip().map(drop))?;
    is_seen_as(&lab.add_pod("node1", "later")?.netns, (INTERNET, PORT), lab.ip("node1")?)
}

/// Restarts the agent as a release whose eBPF object for IPv4 has `start` at the start of a section.
fn upgrade(lab: &TestLab, section: &str, start: &[u8]) -> Result<()> {
    let (folder, mut binary) = (lab.folder().join("next"), fs::read(bin_dir()?.join("podlane"))?);
    let object = object_in(&binary, Family::V4)?;
    let at = object.start + section_in(&binary[object], section)?.start;
    binary[at..at + start.len()].copy_from_slice(start);
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("podlane"), binary)?;
    fs::set_permissions(folder.join("podlane"), Permissions::from_mode(0o755))?;
    fs::copy(bin_dir()?.join("podlane-cni"), folder.join("podlane-cni"))?;
    restart(lab, &folder)
}

fn restart(lab: &TestLab, folder: &Path) -> Result<()> {
    let agent = lab.agent("node1")?;
    agent.stop()?;
    agent.spawn_from(folder)
}

/// The ids of the programs that run on the node's links, once those are the ones that are pinned.
fn running(lab: &TestLab) -> Result<BTreeSet<u32>> {
    eventually("every link to run the pinned programs", || {
        let pins = Pins::of(lab, "node1")?.0;
        let mut pinned = BTreeSet::new();
        for release in fs::read_dir(pins.join("programs"))? {
            for program in fs::read_dir(release?.path())? {
                pinned.insert(ProgramInfo::from_pin(program?.path())?.id());
            }
        }
        let filters = "for link in $(ls /sys/class/net); do tc filter show dev $link ingress; tc filter show dev $link egress; done";
        let filters = lab.sh("node1", filters)?;
        let classic =
            filters.split(" id ").skip(1).filter_map(|rest| rest.split(' ').next()?.parse().ok());
        let mut attached: BTreeSet<u32> = classic.collect();
        for link in fs::read_dir(pins.join("../links")).into_iter().flatten() {
            let link = FdLink::from(PinnedLink::from_pin(link?.path())?);
            attached.insert(link.info()?.program_id());
        }
        ensure!(
            // They call three others. Two more are for other people's links, and this node has none.
            attached.is_subset(&pinned) && (attached.len(), pinned.len()) == (5, 10),
            "{attached:?} run, and {pinned:?} are pinned"
        );
        Ok(attached)
    })
}

#[test]
fn an_upgrade_and_a_rollback_replace_every_program_and_lose_no_packet() -> Result<()> {
    under_traffic(|lab, _| {
        let first = running(lab)?;
        upgrade(lab, "license", b"Dual BSD/GPL")?;
        await_agent(lab)?;
        let second = running(lab)?;
        restart(lab, Path::new("/run/bin"))?;
        await_agent(lab)?;
        assert!(first.is_disjoint(&second) && second.is_disjoint(&running(lab)?));
        Ok(())
    })
}

#[test]
fn the_old_programs_keep_running_if_the_kernel_refuses_the_new() -> Result<()> {
    under_traffic(|lab, _| {
        let before = running(lab)?;
        // The first instruction of a program becomes the call of a helper that no kernel has.
        upgrade(lab, "classifier", &[0x85, 0, 0, 0, 160, 160, 0, 0])?;
        eventually("the readiness probe to give the reason", || {
            let (status, body) = lab.agent("node1")?.get(9712, "/readyz")?;
            ensure!(status == 503 && body.contains("the previous programs keep running"), "{body}");
            Ok(())
        })?;
        assert_eq!(running(lab)?, before);
        Ok(())
    })
}

#[test]
fn live_flows_move_to_a_table_of_another_size() -> Result<()> {
    under_traffic(|lab, client| {
        let (agent, pins) = (lab.agent("node1")?, Pins::of(lab, "node1")?);
        for size in [1000, 400_000] {
            agent.stop()?;
            agent.set_settings(&format!("datapath: {{maxFlows: {size}}}"))?;
            agent.start()?;
            assert_eq!(pins.capacity()?, 2 * size);
            eventually("the flows to be moved", || {
                let of_client = pins
                    .flows()?
                    .into_iter()
                    .filter(|(key, _)| client.ip == std::net::IpAddr::from(key.tuple.src));
                ensure!(of_client.count() == 6);
                Ok(())
            })?;
        }
        Ok(())
    })
}

/// Makes the node's maps look like those of a release whose flow keys have `key_size` bytes.
fn disguise_as_layout(lab: &TestLab, folder: &str, key_size: usize) -> Result<PathBuf> {
    let pins = Pins::of(lab, "node1")?;
    let (flows, other) = (pins.flows()?, pins.0.with_file_name(folder));
    fs::rename(&pins.0, &other)?;
    // The running programs keep their own table, through `flow_tables`.
    fs::remove_file(other.join("flows"))?;
    let pin = format!("/sys/fs/bpf/podlane/{folder}/flows");
    let create =
        format!("map create {pin} type hash key {key_size} value 32 entries 999 name flows");
    let mut commands = vec![create];
    for (key, flow) in flows {
        let mut key = bytes_of(&key).to_vec();
        key.resize(key_size, 0);
        let words = |bytes: &[u8]| bytes.iter().map(u8::to_string).collect::<Vec<_>>().join(" ");
        let (key, flow) = (words(&key), words(bytes_of(&flow)));
        commands.push(format!("map update pinned {pin} key {key} value {flow}"));
    }
    lab.command("node1", "bpftool")?
        .args(["batch", "file", "-"])
        .feed(&(commands.join("\n") + "\n"))?;
    Ok(other)
}

#[allow(unsafe_code)]
fn bytes_of<T: aya::Pod>(value: &T) -> &[u8] {
    // SAFETY: a `Pod` has no padding, so all of its bytes are initialised.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(value).cast(), size_of::<T>()) }
}

#[test]
fn live_flows_move_from_layouts_with_a_shorter_and_a_longer_key() -> Result<()> {
    under_traffic(|lab, _| {
        // The first is an upgrade to this release, and the second a rollback to it.
        for (folder, key_size) in [("v0", 14), ("v2", 24)] {
            let (agent, before) = (lab.agent("node1")?, running(lab)?);
            agent.stop()?;
            let other = disguise_as_layout(lab, folder, key_size)?;
            agent.start()?;
            assert!(running(lab)?.is_disjoint(&before));
            eventually("the other layout to be removed", || {
                ensure!(!other.exists());
                Ok(())
            })?;
        }
        Ok(())
    })
}
