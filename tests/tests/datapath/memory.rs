//! A flow table that has room, in a container that has no memory left.

use std::fs;
use std::path::{Path, PathBuf};

use podlane_abi::{DropReason, TableEvent};
use podlane_tests::{Context, INTERNET, Pins, Result, Spec, TestLab, ensure, eventually};

use crate::nat::udp_socket;

/// A memory cgroup that stands for the agent's container.
struct Container {
    folder: PathBuf,
    /// The cgroup that the test itself is in.
    home: PathBuf,
    usage_file: &'static str,
    limit_file: &'static str,
}

impl Container {
    fn create() -> Result<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let own = |mark| memberships.lines().find_map(|line| Some(line.split_once(mark)?.1));
        let name = format!("podlane-lab-memory-{}", std::process::id());
        let container = if let Some(own) = own(":memory:/") {
            let home = Path::new("/sys/fs/cgroup/memory").join(own);
            let (usage_file, limit_file) = ("memory.usage_in_bytes", "memory.limit_in_bytes");
            Self { folder: home.join(name), home, usage_file, limit_file }
        } else {
            // In version 2, a cgroup that has processes cannot limit its children.
            let root = Path::new("/sys/fs/cgroup");
            let home = root.join(own("0::/").context("the test is in no cgroup")?);
            let (usage_file, limit_file) = ("memory.current", "memory.max");
            Self { folder: root.join(name), home, usage_file, limit_file }
        };
        fs::create_dir(&container.folder)?;
        Ok(container)
    }

    /// The processes that `start` makes stay inside.
    fn run(&self, start: impl FnOnce() -> Result<()>) -> Result<()> {
        fs::write(self.folder.join("cgroup.procs"), "0")?;
        let outcome = start();
        fs::write(self.home.join("cgroup.procs"), "0")?;
        outcome
    }

    fn limit_to_what_it_uses(&self) -> Result<()> {
        let usage = fs::read(self.folder.join(self.usage_file))?;
        Ok(fs::write(self.folder.join(self.limit_file), usage)?)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = eventually("the cgroup to empty", || Ok(fs::remove_dir(&self.folder)?));
    }
}

#[test]
fn a_lack_of_memory_is_not_reported_as_a_full_table() -> Result<()> {
    let container = Container::create()?;
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let agent = lab.agent("node1")?;
    container.run(|| agent.spawn())?;
    agent.wait_until_ready()?;
    let flood = udp_socket(&lab.add_pod("node1", "pod")?.netns, 0)?;
    let pins = Pins::of(&lab, "node1")?;
    // The kernel would kill a running agent, and so free its memory.
    agent.stop()?;
    container.limit_to_what_it_uses()?;

    (1000..41_000).try_for_each(|port| flood.send_to(b"flood", (INTERNET, port)).map(drop))?;
    assert!(pins.counter(TableEvent::OUT_OF_MEMORY.counter())? > 0);
    assert_eq!(pins.counter(TableEvent::OVERFLOWED.counter())?, 0);
    assert_eq!(pins.drops(DropReason::TABLE_FULL)?, 0);
    let advice = lab.sh("node1", "podlane drops")?;
    ensure!(advice.contains("out-of-memory") && advice.contains("Raise the limit"), advice);
    Ok(())
}
