//! What tests need to know about `workload lseek`.

/// The tracepoint that each call hits.
pub const EVENT: &str = "syscalls:sys_enter_lseek";

/// Thread N seeks on the closed descriptor `FIRST_FD + N`.
pub const FIRST_FD: i32 = 1000;

/// Where `--write` keeps its 8-byte word.
pub const WORD_ADDRESS: usize = 0x1000_0000;

/// A write watch on that word.
pub const WATCH: &str = "mem:0x10000000/8:w";

/// The offset that `--stamp` would use now.
pub fn monotonic_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
