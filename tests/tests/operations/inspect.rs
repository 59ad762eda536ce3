//! The commands that show what the node holds and what becomes of its packets.

use std::{
    fs,
    net::{TcpStream, UdpSocket},
    process::Stdio,
    time::Duration,
};

use podlane_tests::{
    Connection, Context, Echo, INTERNET, Pod, Protocol, Result, Run, Spec, TestLab, ensure,
    eventually, tools,
};
use serde_json::{Value, json};

use crate::{find, podlane};

/// Repeats `provoke` until `trace` shows a drop for this reason, and checks that `drops` has
/// counted it.
pub fn cause_is_named(
    lab: &TestLab,
    reason: &str,
    mut provoke: impl FnMut() -> Result<()>,
) -> Result<Value> {
    let file = lab.folder().join(reason);
    let mut trace = lab.command("node1", "podlane")?;
    trace.args(["trace", "--drops", "--seconds", "3", "--output", "json"]).stderr(Stdio::null());
    let line = eventually(reason, || {
        let mut tracer = trace.stdout(fs::File::create(&file)?).spawn()?;
        while tracer.try_wait()?.is_none() {
            provoke()?;
            std::thread::sleep(Duration::from_millis(100));
        }
        let lines = fs::read_to_string(&file)?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<Vec<Value>, _>>()?;
        find(&lines.into(), "reason", reason).cloned()
    })?;
    let drops = lab.podlane("node1", &["drops"])?;
    ensure!(find(&drops, "reason", reason)?["packets"].as_u64() > Some(0), "{drops}");
    ensure!(podlane(lab, "drops")?.1.contains(reason));
    Ok(line)
}

fn send(pod: &Pod, from: &str, to: (std::net::IpAddr, u16), bytes: usize) -> Result<()> {
    pod.netns.enter(|| Ok(UdpSocket::bind((from, 0))?.send_to(&vec![0; bytes], to).map(drop)?))
}

#[test]
fn drops_and_trace_name_the_cause() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("datapath: {maxFlows: 64}"))?;
    let pod = lab.add_pod("node1", "web")?;
    lab.sh("web", "ip address add 10.0.9.9/32 dev eth0")?;
    let line = cause_is_named(&lab, "spoofed-source", || send(&pod, "10.0.9.9", (INTERNET, 9), 1))?;
    assert_eq!(
        (&line["hook"], &line["source"]["address"]),
        (&json!("from-pod"), &json!("10.0.9.9"))
    );

    let line = cause_is_named(&lab, "too-big", || {
        lab.sh("web", "ip route flush cache")?;
        send(&pod, "0.0.0.0", (INTERNET, 9), 4000)
    })?;
    assert_eq!(line["source"]["name"], "default/web");

    // Unanswered flows would give way to new ones, so the table is filled with connections.
    let _server = Echo::start(&lab.netns("internet")?, 80)?;
    let (server, mut open) = ((INTERNET, 80).into(), Vec::new());
    cause_is_named(&lab, "flow-table-full", || {
        let connect = || TcpStream::connect_timeout(&server, Duration::from_millis(300)).ok();
        pod.netns.enter(|| {
            open.extend(std::iter::from_fn(connect).take(100));
            Ok(())
        })
    })?;
    eventually("the programs' log line", || {
        lab.agent("node1")?
            .log()
            .contains("raise datapath.maxFlows")
            .then_some(())
            .context("not logged")
    })
}

#[test]
fn the_node_is_shown_with_names_also_while_the_agent_is_down() -> Result<()> {
    let lab = TestLab::up(
        Spec::workers(1)
            .settings("pool: {warmIps: 0, minimumIps: 3}")
            .env("AWS_SECRET_ACCESS_KEY", "a-secret"),
    )?;
    let (web, other) = (lab.add_pod("node1", "web")?, lab.add_pod("node1", "other")?);
    let _server = Echo::start(&lab.netns("internet")?, 80)?;
    let connection = Connection::open(&web.netns, Protocol::Tcp, (INTERNET, 80))?;
    let outside = connection.round_trip()?.source;
    Connection::once(&other.netns, Protocol::Udp, (INTERNET, 80))?;
    lab.del_pod("other")?;
    the_bundle_is_whole_and_has_no_secret(&lab)?;
    the_documented_recipes_work(&lab)?;

    for is_up in [true, false] {
        let (passed, status) = podlane(&lab, "status")?;
        assert!(passed == is_up && status.contains("#~o......"), "{status}");
        let flows = lab.podlane("node1", &["flows", "--pod", "web", "--port", "80"])?;
        let [flow] = &flows.as_array().context("no list")?[..] else { panic!("{flows}") };
        assert_eq!(
            (&flow["path"], &flow["state"], &flow["source"]["name"]),
            (&json!("snat"), &json!("established"), &json!("default/web"))
        );
        assert_eq!(
            flow["translated_source"],
            json!({"address": outside.ip(), "port": outside.port(), "name": "node"})
        );
        assert_eq!(lab.podlane("node1", &["flows", "--port", "81"])?, json!([]));
        let with = |address: &str| {
            lab.podlane("node1", &["flows", "--pod", "web", "--port", "80", "--address", address])
        };
        assert_eq!(
            with(flow["destination"]["address"].as_str().unwrap_or_default())?[0]["source"],
            flow["source"]
        );
        assert_eq!(with("198.51.100.9")?, json!([]));
        assert_eq!(lab.podlane("node1", &["pods"])?[0]["address"], web.ip.to_string());
        assert!(podlane(&lab, "enis")?.1.contains(&lab.node("node1")?.enis[0].id));
        lab.agent("node1")?.kill()?;
    }
    let (passed, said) = podlane(&lab, "flows --pod nobody")?;
    assert!(!passed && said.contains("no pod \"nobody\""), "{said}");
    assert!(podlane(&lab, "completions bash")?.1.contains("support-bundle"));
    Ok(())
}

fn the_bundle_is_whole_and_has_no_secret(lab: &TestLab) -> Result<()> {
    let settings = "cni: {chain: [{type: mesh, token: a-secret}]}";
    lab.sh("node1", &format!("mkdir /etc/podlane; echo '{settings}' >/etc/podlane/datapath.yaml"))?;
    let unpack = "cd /run; AWS_SECRET_ACCESS_KEY=a-secret podlane support-bundle - | tar -xz; grep -r . podlane-support";
    let content = lab.sh("node1", unpack)?;
    for part in [
        "status.json",
        "doctor.json",
        "flows.json",
        "ledger.json",
        "network.txt",
        "mesh",
        "podlane-cni",
        "default/web",
    ] {
        assert!(content.contains(part), "the bundle lacks {part}");
    }
    assert!(!content.contains("a-secret"));
    Ok(())
}

/// Runs each `bpftool` line of the manual. Its comment names something that it must print.
fn the_documented_recipes_work(lab: &TestLab) -> Result<()> {
    let manual = fs::read_to_string(tools::repository().join("docs/troubleshooting.md"))?;
    let recipes: Vec<_> = manual.lines().filter(|line| line.starts_with("bpftool ")).collect();
    assert!(recipes.len() >= 4);
    for recipe in recipes {
        let (command, comment) = recipe.split_once('#').context("a recipe has no comment")?;
        let promised = comment.split('`').nth(1).context("a recipe promises nothing")?;
        let printed = lab
            .command("node1", tools::find("bpftool")?)?
            .args(command.split_whitespace().skip(1))
            .run()?;
        assert!(printed.contains(promised), "{recipe}\n{printed}");
    }
    Ok(())
}
