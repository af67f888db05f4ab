//! The entry points for each kind of event, and the payload that each one writes.

pub mod block;
pub mod dispatch;
pub mod gap;
pub mod probe;
pub mod raw_tracepoint;
pub mod sample;
pub mod sched;
pub mod syscall;
pub mod tracepoint;
pub mod watchpoint;

/// The kernel has overwritten this much of the entry by the time that a program sees it.
const PREFIX: usize = 8;
/// Lets other perf users have the hit too.
const SHARE: u32 = 1;
