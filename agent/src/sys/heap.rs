//! The C library's heap.

/// Gives free memory back to the kernel. Arming a capture briefly takes many times what it keeps.
pub fn trim() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
