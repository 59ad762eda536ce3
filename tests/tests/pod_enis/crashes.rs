//! A branch pod's ADD and DEL, with the agent killed at one step after another.
//!
//! A step is a system call that can change the node. strace kills the agent as one of its threads
//! is about to make the first call of a kind, in the next round the second, and so on.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, TcpStream};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use podlane_tests::{Context, Echo, Pins, Pod, Result, addresses_in, connects, ensure, eventually};

use crate::site::{FOR_PEER, FOR_VPC, Site, in_group};

/// In strace's notation: netlink requests, changes to maps and attachments, and saved files.
const SYSTEM_CALLS: [&str; 3] = ["sendto", "bpf", "/^rename"];

struct Victim<'a> {
    site: &'a Site,
    sandbox: Pod,
    address: IpAddr,
}

#[test]
fn killing_the_agent_at_any_step_leaks_nothing_and_opens_nothing() -> Result<()> {
    let site = Site::up("m5.xlarge")?;
    let (lab, agent) = (&site.lab, site.lab.agent("node1")?);
    site.lab.await_output("status", &["Trunk"])?;
    let sandbox = lab.add_sandbox("node1", site.create("victim", "node1", &in_group("db"))?)?;
    let _servers = [Echo::start(&sandbox.netns, FOR_PEER)?, Echo::start(&sandbox.netns, FOR_VPC)?];
    let address = addresses_in(&eventually("the first ADD", || lab.cni("ADD", &sandbox))?)[0];
    let victim = Victim { site: &site, sandbox, address };

    agent.kill()?;
    lab.sh("node1", "rm /run/podlane/ledger.json")?;
    agent.start()?;
    victim.check_after("ADD").context("with the ledger lost")?;

    for system_call in SYSTEM_CALLS {
        // How many steps each verb has is known once it has got through them all.
        let mut steps = [("DEL", None), ("ADD", None)];
        for step in 1.. {
            for (verb, count) in &mut steps {
                if count.is_some() {
                    eventually(verb, || lab.cni(verb, &victim.sandbox))?;
                } else if !victim.interrupt(verb, system_call, step)? {
                    *count = Some(step - 1);
                }
                victim.check_after(verb).context(format!("{verb}, {system_call} {step}"))?;
            }
            if let [(_, Some(del)), (_, Some(add))] = steps {
                println!("killed at {del} calls of {system_call} in a DEL, and {add} in an ADD");
                ensure!(del > 0 && add > 0, "strace has missed every call of {system_call}");
                break;
            }
        }
    }
    Ok(())
}

impl Victim<'_> {
    /// Carries out the verb across a kill and a restart. Returns whether the kill came before its end.
    fn interrupt(&self, verb: &str, system_call: &str, step: u32) -> Result<bool> {
        let (lab, agent) = (&self.site.lab, self.site.lab.agent("node1")?);
        // The repair pass that follows a change would otherwise be what is interrupted.
        thread::sleep(Duration::from_millis(250));
        let mut strace = (lab.command("node1", "strace")?)
            .args(["--follow-forks", "--output=/dev/null"])
            .arg(format!("--attach={}", agent.pid().context("the agent does not run")?))
            .arg(format!("--trace={system_call}"))
            .arg(format!("--inject={system_call}:signal=KILL:when={step}"))
            .stderr(Stdio::piped())
            .spawn()?;
        let mut messages = BufReader::new(strace.stderr.take().expect("it is piped")).lines();
        let first = messages.next().context("strace says nothing")??;
        ensure!(first.contains("attached"), "{first}");
        thread::scope(|scope| {
            let call = scope.spawn(|| eventually(verb, || lab.cni(verb, &self.sandbox)));
            while !call.is_finished() && agent.pid().is_some() {
                thread::sleep(Duration::from_millis(5));
            }
            // The plugin finishes a DEL by itself if the agent has gone.
            let is_interrupted = !call.is_finished() || agent.get(9712, "/healthz").is_err();
            agent.kill()?;
            strace.wait()?;
            self.check_closed().context(format!("during the {verb}, at {system_call} {step}"))?;
            agent.start()?;
            call.join().expect("it does not panic").map(|_| is_interrupted)
        })
    }

    /// The pod's group does not admit the node to this port. A path that skipped the group would
    /// stay on the node, and answer at once.
    fn check_closed(&self) -> Result<()> {
        let target = (self.address, FOR_PEER).into();
        self.site.lab.netns("node1")?.enter(|| {
            let is_open = TcpStream::connect_timeout(&target, Duration::from_millis(100)).is_ok();
            ensure!(!is_open, "the node got past the pod's groups");
            Ok(())
        })
    }

    fn check_after(&self, verb: &str) -> Result<()> {
        let lab = &self.site.lab;
        self.check_closed()?;
        eventually("the node to be as the call should leave it", || {
            let kinds: aya::maps::HashMap<_, u32, u8> =
                Pins::of(lab, "node1")?.map("link_kinds")?;
            let counts = [
                kinds.keys().count(),
                lab.held_addresses("node1")?.len(),
                lab.sh("node1", "ip -oneline link")?.matches("link-netns victim").count(),
            ];
            ensure!(counts == [usize::from(verb == "ADD"); 3], "marks, pods and veths: {counts:?}");
            ensure!(verb == "DEL" || connects(&lab.netns("node1")?, (self.address, FOR_VPC))?);
            Ok(())
        })
    }
}
