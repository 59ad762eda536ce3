//! What the probes, `status` and the metrics say when the node is not well.

use std::{thread::sleep, time::Duration};

use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, tc::TcAttachOptions};
use podlane_tests::*;
use serde_json::Value;

use crate::find;

const PORT: u16 = 7;

fn await_warning(lab: &TestLab, reason: &str) -> Result<Value> {
    eventually(reason, || {
        Ok(find(&lab.podlane("node1", &["status"])?["warnings"], "reason", reason)?["message"]
            .clone())
    })
}

fn await_readiness(lab: &TestLab, wanted: u16) -> Result<String> {
    eventually(&format!("/readyz to answer {wanted}"), || {
        let (status, reason) = lab.agent("node1")?.get(9712, "/readyz")?;
        ensure!(status == wanted, "it answers {status}: {reason}");
        Ok(reason)
    })
}

#[test]
fn lost_pins_are_made_again_with_every_connection_kept() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let (pod, agent) = (lab.add_pod("node1", "pod")?, lab.agent("node1")?);
    let _server = Echo::start(&lab.netns("internet")?, PORT)?;
    let lasting = Connection::open(&pod.netns, Protocol::Tcp, (INTERNET, PORT))?;
    let pins = || lab.sh("node1", "cd /sys/fs/bpf/podlane && find . | sort");
    let before = pins()?;
    for damage in ["rm -r /sys/fs/bpf/podlane", "umount --lazy /sys/fs/bpf"] {
        // While the agent is paused, nothing can have been repaired yet.
        agent.signal("STOP")?;
        lab.sh("node1", damage)?;
        sleep(Duration::from_millis(500));
        lasting.round_trip().context(damage)?;
        agent.signal("CONT")?;
        eventually("the pins", || {
            ensure!(pins()? == before, "after `{damage}` there are:\n{}", pins()?);
            Ok(())
        })?;
        agent.stop()?;
        agent.start()?;
        lasting.round_trip()?;
        Connection::once(&pod.netns, Protocol::Udp, (INTERNET, PORT))?;
    }
    Ok(())
}

#[test]
fn an_agent_whose_repairs_keep_failing_is_not_ready() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    lab.agent("node1")?.signal("STOP")?;
    lab.sh("node1", "echo 1 >/proc/sys/net/ipv4/conf/ens5/rp_filter; mount -o bind,ro /proc/sys/net /proc/sys/net; ip route flush table 7060")?;
    lab.agent("node1")?.signal("CONT")?;
    assert!(await_readiness(&lab, 503)?.contains("cannot be repaired"));
    lab.sh("node1", "umount /proc/sys/net")?;
    await_readiness(&lab, 200).map(drop)
}

#[test]
fn a_program_that_gets_ahead_is_named() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let folder =
        Pins::of(&lab, "node1")?.0.join("programs").read_dir()?.next().context("no programs")??;
    // Any program will do, so long as it is not the one that belongs on this hook.
    let mut other = SchedClassifier::from_pin(folder.path().join("podlane_to_link"))?;
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let link = lab
        .netns("node1")?
        .enter(|| Ok(other.attach_with_options("ens5", TcAttachType::Egress, first)?))?;
    assert!(await_warning(&lab, "ProgramAhead")?.to_string().contains("ens5"));
    other.detach(link)?;
    eventually("the warning to go", || {
        ensure!(!lab.sh("node1", "podlane status")?.contains("ProgramAhead"), "it stands");
        Ok(())
    })
}

#[test]
fn a_full_run_is_not_blamed_on_ec2_and_does_not_keep_the_agent_from_starting() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("pool: {warmIps: 1}"))?;
    // The ledger is replaced by renaming, which a mount point refuses just as a full disk would.
    lab.sh("node1", "mount --bind /run/podlane/ledger.json /run/podlane/ledger.json")?;
    lab.add_pod("node1", "pod")?;
    let said = await_warning(&lab, "PoolCannotGrow")?.to_string();
    assert!(said.contains("ledger.json") && !said.contains("EC2"), "{said}");
    lab.agent("node1")?.stop()?;
    lab.agent("node1")?.spawn()?;
    await_warning(&lab, "LedgerNotSaved")?;
    lab.sh("node1", "umount /run/podlane/ledger.json")?;
    lab.add_pod("node1", "next").map(drop)
}

#[test]
fn status_shows_only_the_room_that_there_is_and_names_an_eni_that_was_taken() -> Result<()> {
    let lab =
        TestLab::up(Spec::workers(1).instance_type("t3.small").settings("pool: {warmIps: 1}"))?;
    let (_, second) = lab.pods_on_two_enis("node1")?;
    let has_no_room = |limit: &str| {
        eventually(limit, || {
            let room = lab.podlane("node1", &["status"])?["pool"]["room"].take();
            ensure!(room["pods"] == 0 && room["limit"]["limit"] == limit, "{room}");
            Ok(())
        })
    };
    let await_spare = || {
        eventually("a spare address", || {
            ensure!(lab.podlane("node1", &["status"])?["pool"]["free"] == 1, "there is none");
            Ok(())
        })
    };
    await_spare()?;
    lab.fault(Fault::Deny(Calls::mutating()))?;
    lab.add_pod("node1", "denied")?;
    has_no_room("denied")?;
    lab.fault(Fault::Clear)?;

    await_spare()?;
    let subnet = lab.status()?.subnets[0].name.clone();
    lab.fault(Fault::FillSubnet { subnet: subnet.clone(), leave: 0 })?;
    lab.add_pod("node1", "last")?;
    has_no_room("subnet_full")?;
    let (_, page) = lab.agent("node1")?.get(9712, "/metrics")?;
    assert!(
        page.contains(&format!(
            "podlane_subnet_free_addresses{{subnet=\"{}\"}} 0",
            subnet_id(&subnet)
        )),
        "{page}"
    );

    let eni = lab.node("node1")?.eni_of(second.ip).context("no ENI")?.id.clone();
    lab.fault(Fault::DetachEni { eni: eni.clone() })?;
    let said = await_warning(&lab, "AddressesLost")?.to_string();
    assert!(said.contains(&eni) && said.contains(&second.name), "{said}");
    Ok(())
}
