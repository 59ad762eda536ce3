//! The commands of `cargo xtask`, spelled as scripts use them.

use std::fs;
use std::path::Path;
use std::process::Command;

use podlane_tests::{Context, INTERNET, Lab, Result, Run, ensure, eventually, xtask};
use serde_json::Value;

/// A lab that the command line starts, and that is taken down even if the test fails.
struct CommandLineLab(String);

impl CommandLineLab {
    fn new(purpose: &str) -> Self {
        Self(format!("{purpose}-{}", std::process::id()))
    }

    fn run(&self, task: &str, words: &str) -> Result<String> {
        xtask()?.args([task, "--name", &self.0]).args(words.split(' ')).run()
    }

    fn json(&self, task: &str, words: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(task, words)?)?)
    }
}

impl Drop for CommandLineLab {
    fn drop(&mut self) {
        Lab::down(&self.0).ok();
    }
}

#[test]
fn a_lab_is_driven_from_up_to_down_by_its_commands() -> Result<()> {
    let lab = CommandLineLab::new("commands");
    lab.run(
        "lab",
        "up --nodes 1 --control-planes 1 --instance-type t3.medium --env WARM_IP_TARGET=2",
    )?;
    assert!(
        lab.run("lab", "up --no-agent")
            .is_err_and(|error| error.to_string().contains("already up"))
    );
    let result = lab.json("lab", "pod add node1 web --host-port 8080:80")?;
    let status = lab.json("lab", "status --output json")?;
    let (pod, node) = (&status["pods"][0], &status["nodes"][0]);
    let address = pod["ip"].as_str().context("the pod has no address")?;
    assert_eq!(result["ips"][0]["address"], format!("{address}/32"));
    assert_eq!([&pod["name"], &pod["node"], &status["nodes"][1]["name"]], ["web", "node1", "cp1"]);
    assert!(
        node["enis"][0]["addresses"]
            .as_array()
            .is_some_and(|addresses| addresses.contains(&pod["ip"]))
    );
    assert!(status["ec2_calls"]["AssignPrivateIpAddresses"].as_u64() > Some(0));

    lab.run("lab", "agent kill node1")?;
    lab.run("lab", &format!("exec web -- ping -c1 -W5 {INTERNET}"))?;
    lab.run("lab", "agent start node1")?;
    assert!(lab.run("inspect", "--node node1 pods --output json")?.contains(address));
    lab.run("lab", "fault throttle Describe* --count 1")?;
    lab.run("lab", "pod del web")?;
    assert!(lab.run("lab", "exec web -- true").is_err());
    lab.run("lab", "down")?;
    assert!(!Path::new(node["netns"].as_str().context("the node has no namespace")?).exists());
    Ok(())
}

/// The parent of a process, from `/proc`.
fn parent(pid: &str) -> Result<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    Ok(status
        .lines()
        .find_map(|line| line.strip_prefix("PPid:"))
        .context("no parent")?
        .trim()
        .into())
}

#[test]
fn a_crash_of_the_server_ends_the_nodes_and_down_removes_the_rest() -> Result<()> {
    let named = CommandLineLab::new("crash");
    named.run("lab", "up --no-agent")?;
    let lab = Lab::open(&named.0)?;
    let netns = lab.netns("node1")?;
    let init = netns.path().iter().nth(2).context("the path names a process")?.to_string_lossy();
    let server = parent(&parent(&init)?)?;
    assert!(fs::read_to_string(format!("/proc/{server}/cmdline"))?.contains(&named.0));
    Command::new("sh").args(["-c", &format!("kill -KILL {server}")]).run()?;
    eventually("the node to end", || {
        ensure!(!netns.path().exists());
        Ok(())
    })?;
    named.run("lab", "down")?;
    assert!(!lab.folder().exists());
    Ok(())
}

#[test]
fn bad_arguments_are_named_and_leave_no_lab() {
    let lab = CommandLineLab::new("refused");
    for (words, cause) in [
        ("up --no-agent --instance-type m5.huge", "unknown instance type m5.huge"),
        ("up --no-agent --config /nonexistent.yaml", "cannot read /nonexistent.yaml"),
        ("up --no-agent --env WARM_IP_TARGET", "KEY=VALUE"),
        ("up --no-agent --subnet 10.0.0.0/28 --nodes 12", "InsufficientFreeAddressesInSubnet"),
        ("status", "no lab named"),
    ] {
        let error = lab.run("lab", words).expect_err(words).to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(
        Lab::down("../elsewhere")
            .is_err_and(|error| error.to_string().contains("cannot name a lab"))
    );
}

#[test]
fn a_test_filter_that_selects_nothing_is_a_failure() -> Result<()> {
    for (stage, cause) in
        [("lab", "no test ran"), ("linux-6.1", "no test ran"), ("lint", "no tests to filter")]
    {
        let error = xtask()?.args(["test", stage, "no_such_test"]).run().expect_err(stage);
        assert!(error.to_string().contains(cause), "{error}");
    }
    Ok(())
}

#[test]
fn the_demo_shows_traffic_that_skips_the_stack() -> Result<()> {
    let output = xtask()?.arg("demo").run()?;
    assert!(
        output.contains("the pod's own address; the node's IP stack forwarded 0 packets"),
        "{output}"
    );
    assert!(
        output.contains("the node's address; the node's IP stack forwarded 0 packets"),
        "{output}"
    );
    Ok(())
}
