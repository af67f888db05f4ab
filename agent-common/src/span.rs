//! The events that Tripline makes for the spans that no pair of tracepoints gives.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The kernel's `DISK_NAME_LEN`.
pub const DISK_NAME_LEN: usize = 32;

/// Why a thread became runnable.
pub mod cause {
    pub const WAKEUP: u32 = 0;
    pub const NEW: u32 = 1;
    pub const PREEMPTION: u32 = 2;
}

/// The kernel's task states that a thread can leave its CPU in.
pub mod task_state {
    pub const RUNNING: u32 = 0;
    pub const INTERRUPTIBLE: u32 = 1;
    pub const UNINTERRUPTIBLE: u32 = 2;
    pub const STOPPED: u32 = 4;
    pub const TRACED: u32 = 8;
    pub const PARKED: u32 = 0x40;
    /// As `task_state_index` reports it.
    pub const IDLE: u32 = 0x80;
}

/// The payload of `sched:runqueue_entry`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Runnable {
    /// One of [`cause`].
    pub cause: u32,
    pub prio: i32,
}

/// The payload of `sched:offcpu_entry`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct SwitchOut {
    /// One of [`task_state`].
    pub state: u32,
}

/// The payload of both scheduler spans' ends: the thread that gave up the CPU.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct SwitchIn {
    pub prev_comm: [u64; 2],
    pub prev_pid: u32,
    pub reserved: u32,
}

/// The payload of `sched:thread_killed`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Killed {
    pub sig: u32,
}

/// The payload of `block:request_entry`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Issue {
    pub request: u64,
    pub sector: u64,
    pub bytes: u32,
    /// The kernel's `enum req_op`.
    pub op: u32,
    pub disk: [u8; DISK_NAME_LEN],
}

/// The payload of `block:request_exit`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Completion {
    pub request: u64,
    pub failed: u8,
    pub reserved: [u8; 7],
}

/// The task that asked for a block request, kept until the request completes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Requester {
    /// The address of its `task_struct`, which is valid only while that has `global_tid`.
    pub task: u64,
    pub global_tid: u32,
    pub tid: u32,
    pub pid: u32,
    pub uid: u32,
    pub comm: [u64; 2],
}

/// What the programs of these events, and the test for interrupts, know of the running kernel.
/// Offsets are named `structure_member`.
#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct SpanLayout {
    /// For a wakeup, one of [`cause`]. For a switch, whether only preemptions are wanted.
    pub variant: u32,
    pub task_state: u32,
    pub task_prio: u32,
    pub task_cpu: u32,
    pub task_on_cpu: u32,
    pub request_cmd_flags: u32,
    pub request_data_len: u32,
    pub request_sector: u32,
    pub request_bio: u32,
    pub request_biotail: u32,
    pub request_tag: u32,
    pub request_internal_tag: u32,
    pub request_mq_hctx: u32,
    /// The offset of the request's pointer to its disk, or to its queue if `queue_disk` is not
    /// zero.
    pub request_disk: u32,
    pub queue_disk: u32,
    pub disk_name: u32,
    pub hctx_tags: u32,
    pub hctx_sched_tags: u32,
    pub tags_static_rqs: u32,
    /// The bits of the preempt count for hardware interrupts and NMIs; zero if it cannot be read.
    pub hardirq_mask: u32,
    /// The count's offset in the task, or where it is per CPU, from that CPU's run queue.
    pub preempt_count: i32,
    /// These two lead from a task to its run queue. They are zero where the count is in the task.
    pub task_cfs_rq: u32,
    pub cfs_rq_rq: u32,
    pub task_exit_code: u32,
}
