//! The limit on the agent's memory, against which the kernel also counts the maps.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use podlane_messages::report::MemoryLimit;

/// cgroup v1 writes "no limit" as a number above this.
const UNLIMITED: u64 = 1 << 62;

pub fn limit() -> MemoryLimit {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    limit_in(Path::new("/sys/fs/cgroup"), &memberships)
}

/// `memberships` has a line for each hierarchy. The kernel lists those of cgroup v1 first.
fn limit_in(mounts: &Path, memberships: &str) -> MemoryLimit {
    let own_file = memberships.lines().find_map(|line| {
        let (root, file, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "memory", own] => (mounts.join("memory"), "memory.limit_in_bytes", own),
            [_, "", own] => (mounts.to_owned(), "memory.max", own),
            _ => return None,
        };
        // A container may have only its own cgroup mounted there.
        let mut folders = [root.join(own.trim_start_matches('/')), root].into_iter();
        // The machine's root cgroup has neither file, and says nothing about the agent's.
        let is_cgroup =
            |folder: &PathBuf| [file, "cgroup.type"].iter().any(|it| folder.join(it).exists());
        folders.find(is_cgroup).map(|folder| folder.join(file))
    });
    match own_file.map(fs::read_to_string) {
        Some(Ok(text)) => match text.trim().parse() {
            Ok(bytes @ ..UNLIMITED) => MemoryLimit::Bytes(bytes),
            Err(_) if text.trim() != "max" => MemoryLimit::Unknown,
            _ => MemoryLimit::Unlimited,
        },
        // The cgroup does not have the memory controller.
        Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => MemoryLimit::Unlimited,
        _ => MemoryLimit::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use MemoryLimit::{Bytes, Unknown, Unlimited};

    use super::*;

    #[test]
    fn a_limit_that_cannot_be_read_is_not_taken_for_none() {
        let (v1, v2) = ("4:memory:/pod\n0::/\n", "0::/pod\n");
        for (memberships, file, text, expected) in [
            (v2, "pod/memory.max", "4096\n", Bytes(4096)),
            (v2, "memory.max", "4096\n", Bytes(4096)),
            (v2, "pod/memory.max", "max\n", Unlimited),
            (v2, "pod/cgroup.type", "domain\n", Unlimited),
            (v2, "cgroup.procs", "1\n", Unknown),
            (v2, "pod/memory.max", "", Unknown),
            (v2, "other/memory.max", "max\n", Unknown),
            (v1, "memory/pod/memory.limit_in_bytes", "4096\n", Bytes(4096)),
            (v1, "memory/memory.limit_in_bytes", "9223372036854771712\n", Unlimited),
            ("", "memory.max", "max\n", Unknown),
        ] {
            let mounts = tempfile::tempdir().unwrap();
            let path = mounts.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            assert_eq!(limit_in(mounts.path(), memberships), expected, "{file}: {text:?}");
        }
    }
}
