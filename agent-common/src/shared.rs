//! The values of the maps that both the programs and the agent touch while a capture runs.
//! `docs/ordering.md` gives the protocol.

use core::mem::offset_of;

use crate::loss::Cause;

/// A batch is sent once it is this long.
pub const BATCH_LEN: usize = 8 << 10;
/// No section starts past this offset in a buffer.
pub const WINDOW: usize = 32 << 10;
/// The most that one write adds: a payload, or a piece of a section.
pub const MAX_PIECE: usize = 8 << 10;
pub const BUFFER_LEN: usize = WINDOW + MAX_PIECE + 16;
/// Each CPU's buffers: the batch, then those for writers that nest.
pub const BUFFERS_PER_CPU: u32 = 4;
pub const EXCERPT_LEN: usize = 512;

#[repr(C, align(64))]
pub struct CpuState {
    /// How many writers are at work here, plus one while the agent collects the batch.
    pub depth: u64,
    /// The gate. Hits count only while it is not zero.
    pub open: u64,
    /// Whether there is anything to collect. Writers set it, and the agent clears it at each round.
    pub news: u64,
    /// Whether the agent is asleep, so that the next writer must wake it.
    pub armed: u64,
    /// Rises with every loss, so that the agent need not scan [`EventCounters`].
    pub losses: u64,
    /// The id of the last cgroup seen here, and in the low bit whether it is in scope.
    pub cgroup_answer: u64,
    /// The gate of a CPU that is not traced, for the spans that start on one that is.
    pub open_for_ends: u64,
    /// The address of this CPU's preempt count, once it has been found.
    pub preempt_count: u64,
}

#[repr(C)]
pub struct Buffer {
    /// The length of the finished records, where the next one starts. Less than [`BATCH_LEN`].
    pub len: u64,
    /// How many nested writers want this buffer.
    pub claims: u64,
    /// The position of a walk up a tree or a stack, between its steps.
    pub walk: [u64; 2],
    /// The address of the record's task, for steps and details.
    pub task: u64,
    pub reserved: [u64; 7],
    /// The end of the record being written.
    pub end: u64,
    /// The start of the section being written.
    pub section: u32,
    /// Sent with `bytes`: whether no older record of this CPU can follow them. It also moves the
    /// records of a raw sample, which starts at 4 modulo 8, into alignment.
    pub proof: u32,
    pub bytes: [u8; BUFFER_LEN],
    pub scratch: [u64; crate::aggregation::scratch::LEN / 8],
    /// Memory that is copied in one call and then read by words: registers, or a block of a stack.
    pub excerpt: [u64; EXCERPT_LEN / 8],
    /// The kernel's stack at a system call's entry, and at its exit.
    pub cached_stacks: [CachedStack; 2],
}

#[repr(C)]
pub struct CachedStack {
    /// The stack's length in bytes, which is zero until the first hit.
    pub len: u64,
    pub addresses: [u64; Self::FRAMES],
}

impl CachedStack {
    pub const FRAMES: usize = 15;
}

const _: () = assert!(size_of::<Buffer>().is_multiple_of(64));
const _: () = assert!(offset_of!(Buffer, proof) + 4 == offset_of!(Buffer, bytes));

/// The sum of two words, since an atomic add costs a tenth of a program's time.
#[repr(C)]
pub struct Count {
    /// Only the writer that has the CPU's batch adds to this one.
    pub plain: u64,
    pub atomic: u64,
}

/// What the programs count of one event on one CPU. It is at `cpu * events + event` in its map.
#[repr(C, align(64))]
pub struct EventCounters {
    /// Each hit in scope is one of these two.
    pub matched: Count,
    pub filtered: Count,
    /// Matched hits that were not sent for the sake of `--min`. They are reported as filtered.
    pub absorbed: Count,
    /// Spans that the stream knows nothing of: those that ended at this event and were not wanted,
    /// and those that started at it and were replaced, or found no room.
    pub spans_filtered: u64,
    pub spans_replaced: u64,
    pub spans_evicted: u64,
    /// Returns that could not be paired, if the stream does not have them.
    pub spans_discarded: u64,
    /// Indexed by [`Cause`].
    pub lost: [u64; Cause::COUNT],
    /// When the first loss that the agent has not seen happened, or zero.
    pub first_loss: u64,
    pub last_loss: u64,
    /// Runs of the program that its miss counter has yet to see.
    pub unmatched_runs: u64,
    /// Hits that the miss counter saw and the program did not: those in scope, and the others.
    pub skipped: u64,
    pub skipped_outside: u64,
    /// What a perf event's program can account for in the kernel's count of that event.
    pub runs: u64,
    /// Those of them that were in scope, for a sampled event that other tasks hit too.
    pub runs_in_scope: u64,
    /// A watchpoint's last trap: a digest of the registers, and the perf event that was first to
    /// fire.
    pub trap_digest: u64,
    pub trap_slot: u64,
    /// When a thread began to retry an exclusive store that a watchpoint makes fail, or zero.
    pub stuck_since: u64,
    /// When an exec first removed the event from a task in scope, or zero.
    pub dropped_at: u64,
    /// The address of a perf event that a task outside the scope has had throttled, or zero.
    pub throttled_event: u64,
}

/// A byte for each thread id of the initial PID namespace. Each new task overwrites its own, so
/// the table cannot fill, and a reused id inherits nothing.
pub mod task {
    pub const PER_ENTRY: u32 = 4096;
    /// The kernel's `PID_MAX_LIMIT`.
    pub const LIMIT: u32 = 1 << 22;

    pub const TRACED: u8 = 1;
    /// A launched command that is still the agent's code. It becomes traced at its exec.
    pub const LAUNCHING: u8 = 2;
    /// The agent, or a reader of its output.
    pub const IGNORED: u8 = 4;
    /// In a system call whose strings must be read again.
    pub const REREAD: u8 = 8;
    /// A kernel thread that was last woken by an ignored task, as for a write to a terminal.
    pub const SERVING: u8 = 16;
    /// It was still runnable when it last left a CPU.
    pub const PREEMPTED: u8 = 128;
}

/// What the `translate` program found out about a `struct pid`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Translation {
    pub global_id: u64,
    pub level: u64,
    pub namespace: u64,
}

/// A question to the `name_address` program, and its answer.
#[repr(C)]
pub struct Naming {
    pub address: u64,
    /// The name, as `%pS` prints it. It has room for `KSYM_NAME_LEN`, two numbers and a module.
    pub text: [u8; Self::TEXT_LEN],
}

impl Naming {
    pub const TEXT_LEN: usize = 640;
}
