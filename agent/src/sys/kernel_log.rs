//! The kernel's message buffer.

const READ_ALL: i32 = 3;
const SIZE_BUFFER: i32 = 10;

/// Empty without the right to read it. Reading consumes nothing.
pub fn read() -> String {
    // SAFETY: this action takes no buffer.
    let size = unsafe { libc::klogctl(SIZE_BUFFER, std::ptr::null_mut(), 0) }.max(0);
    let mut log = vec![0u8; size as usize];
    // SAFETY: the kernel writes at most `size` bytes.
    let len = unsafe { libc::klogctl(READ_ALL, log.as_mut_ptr().cast(), size) }.max(0);
    String::from_utf8_lossy(&log[..len as usize]).into_owned()
}
