//! The limit on the agent's memory, against which the kernel also counts the maps.

use std::{fs, path::Path};

/// cgroup v1 writes "no limit" as a number above this.
const UNLIMITED: u64 = 1 << 62;

/// That of the agent's own cgroup, in bytes.
pub fn limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    memberships.lines().find_map(|line| {
        let (root, file, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "memory", own] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", own),
            [_, "", own] => ("/sys/fs/cgroup", "memory.max", own),
            _ => return None,
        };
        // A container may have only its own cgroup mounted there.
        let folders = [Path::new(root).join(own.trim_start_matches('/')), root.into()];
        let text = folders.iter().find_map(|folder| fs::read_to_string(folder.join(file)).ok())?;
        text.trim().parse().ok().filter(|&bytes| bytes < UNLIMITED)
    })
}
