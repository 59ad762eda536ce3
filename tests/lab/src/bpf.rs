//! tc programs of a few instructions, written out by hand so that they need no compiler.

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

/// `registers` has the source in its high four bits, and the destination in its low four.
pub const fn instruction(code: u64, registers: u64, offset: u64, value: u32) -> u64 {
    code | registers << 8 | offset << 16 | (value as u64) << 32
}

/// Loads a program, and pins it at a path on a bpffs.
#[allow(unsafe_code)]
pub fn pin(program: &[u64], path: &Path) -> Result<()> {
    const PROG_LOAD: u32 = 5;
    const OBJ_PIN: u32 = 6;
    const SCHED_CLS: u64 = 3;
    let path = CString::new(path.as_os_str().as_bytes())?;
    let call = |command: u32, attributes: [u64; 3]| {
        // SAFETY: both commands take these three words, and only read what they point at.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), 24) };
        u32::try_from(result).map_err(|_| std::io::Error::last_os_error())
    };
    let kind = SCHED_CLS | (program.len() as u64) << 32;
    let loaded = call(PROG_LOAD, [kind, program.as_ptr() as u64, c"MIT".as_ptr() as u64])?;
    // SAFETY: the kernel has just opened this descriptor, and nothing else owns it.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded.cast_signed()) };
    Ok(call(OBJ_PIN, [path.as_ptr() as u64, loaded.as_raw_fd().try_into()?, 0]).map(drop)?)
}
