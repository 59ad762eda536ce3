//! More clients at once than the agent should make room for.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use podlane_tests::*;
use serde_json::json;

/// How many entries the agent has in a folder of `/proc`: `fd` or `task`.
fn agents(lab: &TestLab, folder: &str) -> Result<usize> {
    Ok(lab
        .sh("node1", &format!("ls /proc/$(pgrep -xo podlane)/{folder} | wc -l"))?
        .trim()
        .parse()?)
}

#[test]
fn idle_connections_from_a_pod_keep_out_neither_probes_nor_pods() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let (pod, node) = (lab.add_pod("node1", "greedy")?, lab.ip("node1")?);
    let before = agents(&lab, "fd")?;
    let connect = |port| TcpStream::connect(SocketAddr::from((node, port)));
    let ports = [9712, 61678].into_iter().cycle().take(500);
    let mut idle: Vec<_> = pod.netns.enter(|| ports.map(|port| Ok(connect(port)?)).collect())?;
    assert_eq!(lab.agent("node1")?.get(9712, "/healthz")?.0, 200);
    let open = agents(&lab, "fd")?;
    assert!(open < before + 200, "{before} descriptors became {open}");
    lab.add_pod("node1", "next")?;

    let last = idle.last_mut().context("no connection")?;
    last.set_read_timeout(Some(PATIENCE))?;
    last.read_to_end(&mut Vec::new()).context("an idle connection stays open")?;

    let (mut talker, mut answer) = (pod.netns.enter(|| Ok(connect(9712)?))?, String::new());
    talker.set_read_timeout(Some(PATIENCE))?;
    // The agent may reset the connection before either ends.
    write!(talker, "GET /healthz HTTP/1.1\r\nPadding: {}\r\n\r\n", "x".repeat(100_000)).ok();
    talker.read_to_string(&mut answer).ok();
    assert!(!answer.contains("200 OK"), "{answer}");
    Ok(())
}

#[test]
fn many_dels_and_a_large_gc_take_only_a_few_threads() -> Result<()> {
    const EACH: usize = 40;
    let lab = TestLab::up(Spec::workers(1).settings("pool: {prefixDelegation: true}"))?;
    let pods = in_parallel(0..2 * EACH, |n| lab.add_pod("node1", &format!("pod-{n}")));
    let pods = pods.into_iter().collect::<Result<Vec<_>>>()?;
    let gc = json!({"cniVersion": "1.1.0", "name": "podlane", "type": "podlane-cni", "cni.dev/valid-attachments": []});
    let before = agents(&lab, "task")?;
    thread::scope(|scope| {
        let work = scope.spawn(|| {
            in_parallel(&pods[..EACH], |pod| lab.cni("DEL", pod))
                .into_iter()
                .collect::<Result<Vec<_>>>()?;
            lab.plugin("node1", "podlane-cni", &pods[0].cni_env("GC"), gc.to_string().as_bytes())
        });
        while !work.is_finished() {
            let threads = agents(&lab, "task")?;
            assert!(threads <= before + 16, "{before} threads became {threads}");
        }
        work.join().expect("the calls do not panic")
    })?;
    eventually("every address to be free", || {
        ensure!(lab.held_addresses("node1")?.is_empty(), "some are held");
        Ok(())
    })
}
