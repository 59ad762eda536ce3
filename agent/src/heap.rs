//! The allocator's spare memory.

/// Returns what is free to the kernel. glibc would keep for good what loading the programs or
/// listing the Services took for a moment.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: the function has no preconditions.
    let _ = unsafe { libc::malloc_trim(0) };
}
