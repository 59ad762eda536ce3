//! The import of the three files that make up version 1 of the ledger.

use std::fs;

use podlane_tests::{Families, Result, Spec, TestLab, ensure, eventually, ping, tools};
use serde_json::{Value, json};

use crate::{PEER, await_status};

const EMPTY_POOL: &str = "agent/src/store/released/e16a3f0-ipv6/ledger.json";

fn read_ledger(lab: &TestLab) -> Result<Value> {
    Ok(serde_json::from_str(&lab.sh("node1", "cat /run/podlane/ledger.json")?)?)
}

fn write(lab: &TestLab, name: &str, content: &Value) -> Result<()> {
    Ok(fs::write(lab.path("node1", &format!("/run/podlane/{name}"))?, content.to_string())?)
}

/// Stores a ledger with one pod as version 1, which an agent does after a rollback. No veth says when
/// its pod started, so `since` shows afterwards which file an agent has believed.
fn write_version_1(lab: &TestLab, ledger: &Value, since: u64) -> Result<()> {
    let entry = &ledger["interfaces"][0];
    let (interface, addresses) = (&entry["interface"], &entry["interface"]["addresses"]);
    let mut record = interface["veth"].clone();
    record["name"] = entry["pod"].clone();
    record["second_address"] = addresses["second"].clone();
    let (mut pool, mut ipv6) =
        (ledger["pools"][0]["ledger"].clone(), json!({"claim": ledger["ipv6_prefix"]}));
    if let Some(held) = pool["allocations"].get_mut(addresses["first"].as_str().unwrap()) {
        (held["since"], held["record"]) = (since.into(), record);
        pool["version"] = 1.into();
    } else {
        pool = serde_json::from_slice(&fs::read(tools::repository().join(EMPTY_POOL))?)?;
        ipv6["allocations"] = json!([
            {"address": addresses["first"], "key": interface["key"], "since": since, "record": record}
        ]);
    }
    write(lab, "ledger.json", &pool)?;
    write(lab, "ipv6.json", &ipv6)?;
    write(lab, "carriers.json", &json!({}))
}

fn count_version_1_files(lab: &TestLab) -> Result<usize> {
    let names = lab.sh("node1", "ls /run/podlane")?;
    Ok(names.lines().filter(|name| ["ipv6.json", "carriers.json"].contains(name)).count())
}

fn await_import(lab: &TestLab, since: u64) -> Result<()> {
    eventually("the ledger to be one file", || {
        let ledger = read_ledger(lab)?;
        ensure!(ledger["version"] == 2, "{ledger}");
        ensure!(ledger["interfaces"][0]["interface"]["since"] == since, "{ledger}");
        ensure!(count_version_1_files(lab)? == 0, "files of version 1 are left");
        Ok(())
    })
}

#[test]
fn version_1_of_the_ledger_is_imported_at_every_upgrade_and_then_removed() -> Result<()> {
    for families in [Families::Ipv6, Families::Dual] {
        let lab = TestLab::up(Spec::workers(1).ip_family(families))?;
        let (pod, agent) = (lab.add_pod("node1", "web")?, lab.agent("node1")?);
        let listed = || {
            let mut rows = lab.podlane("node1", &["pods"])?;
            rows[0]["age_seconds"].take();
            anyhow::Ok(rows)
        };
        let (before, ledger) = (listed()?, read_ledger(&lab)?);
        assert_eq!(ledger["pools"] == json!([]), families == Families::Ipv6);

        agent.kill()?;
        write_version_1(&lab, &ledger, 1)?;
        assert_eq!(listed()?, before, "the commands read version 1 without an agent");
        agent.start()?;
        await_import(&lab, 1)?;

        // The second upgrade finds /run full. A mount point refuses the rename as a full disk would.
        agent.kill()?;
        write_version_1(&lab, &ledger, 2)?;
        lab.sh("node1", "mount --bind /run/podlane/ledger.json /run/podlane/ledger.json")?;
        agent.spawn()?;
        await_status(&lab, "node1", "LedgerNotSaved")?;
        assert_eq!(count_version_1_files(&lab)?, 2);
        agent.kill()?;
        lab.sh("node1", "umount /run/podlane/ledger.json")?;
        agent.start()?;
        await_import(&lab, 2)?;

        // An agent has died after it wrote version 2, and before it removed the other files.
        agent.kill()?;
        let imported = read_ledger(&lab)?;
        write_version_1(&lab, &ledger, 3)?;
        write(&lab, "ledger.json", &imported)?;
        agent.start()?;
        await_import(&lab, 2)?;

        assert_eq!(listed()?, before);
        ping(&pod.netns, PEER)?;
        ping(&lab.add_pod("node1", "next")?.netns, PEER)?;
    }
    Ok(())
}
