//! The layout of a record, in a batch, in the merger and in a block.
//!
//! ```text
//! | Header | payload, padded to 8 | SectionHeader | data, padded to 8 | SectionHeader | ...
//! ```
//!
//! Padding is stale, here and between a payload's fields: it must never reach an output.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most addresses in one half of a stack, as `kernel.perf_event_max_stack` has it by default.
pub const MAX_FRAMES: usize = 127;
pub const COMM_LEN: usize = 16;
pub const HEADER_LEN: usize = size_of::<Header>();
pub const SECTION_HEADER_LEN: usize = size_of::<SectionHeader>();
/// The most that [`Header::size`] can express.
pub const MAX_RECORD_LEN: usize = u16::MAX as usize & !7;

/// Rounds a length up to the alignment of records and sections.
#[inline(always)]
pub const fn padded(len: usize) -> usize {
    (len + 7) & !7
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Header {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub ts: u64,
    /// The length of the whole record, a multiple of 8.
    pub size: u16,
    pub payload_len: u16,
    /// An index into the catalog, or one of [`meta`].
    pub event: u16,
    /// Bits from [`flag`].
    pub flags: u16,
    /// The thread's id in the agent's PID namespace, which `pid` is in too.
    pub tid: u32,
    pub pid: u32,
    pub uid: u32,
    pub cpu: u32,
    /// The task's name, which ends at the first NUL.
    pub comm: [u8; COMM_LEN],
}

const _: () = assert!(HEADER_LEN == 48 && core::mem::offset_of!(Header, comm) == 32);

pub mod flag {
    /// The record arrived after a `HALF` flush had passed its time, so it is out of order.
    pub const LATE: u16 = 1;
    /// The event's filter could not decide.
    pub const UNDECIDED: u16 = 1 << 1;
    /// The hit happened in kernel mode (watchpoints and sampled events).
    pub const KERNEL_MODE: u16 = 1 << 2;
    /// A [`meta::REREAD`](super::meta::REREAD) will follow.
    pub const REREAD_DUE: u16 = 1 << 3;
    /// A string of this hit could not be read yet, so the agent adds it to the metrics.
    pub const DEFERRED: u16 = 1 << 4;
    /// The hit ends a span whose start was deferred.
    pub const ENDS_DEFERRED: u16 = 1 << 5;
    /// The hit is a function's entry that continues an earlier call, or a return whose call's start
    /// is not certain. It makes no span of that call.
    pub const UNPAIRED: u16 = 1 << 6;
    /// The kernel kept this start until its span proved long enough, and paired it itself.
    pub const HELD: u16 = 1 << 7;
    /// The hit happened in a hardware interrupt or an NMI.
    pub const HARDIRQ: u16 = 1 << 8;
    pub const SOFTIRQ: u16 = 1 << 9;
    /// The task that was running is outside the scope, so no span of its own starts here.
    pub const TASK_OUTSIDE: u16 = 1 << 10;
    /// The thread that the event is about is outside the scope.
    pub const SUBJECT_OUTSIDE: u16 = 1 << 11;
    /// With both, the hit is wanted only as the end of a span.
    pub const OUTSIDE: u16 = TASK_OUTSIDE | SUBJECT_OUTSIDE;
    /// The event's filter rejected the hit, which is here because it closes a span.
    pub const REJECTED: u16 = 1 << 12;
    /// The start of something that was already under way, with the time that the capture began.
    pub const IN_PROGRESS: u16 = 1 << 13;
    /// The running task's stack and memory are not those of the record's task.
    pub const NOT_RUNNING: u16 = 1 << 14;
    /// The record has no task to give details of.
    pub const ANONYMOUS: u16 = 1 << 15;
}

/// Event numbers of the records that describe the stream rather than a hit.
pub mod meta {
    pub const FIRST: u16 = 0xff00;
    /// Payload: [`GapPayload`](super::GapPayload).
    pub const GAP: u16 = FIRST;
    /// Announces a gap at its start. The payload's `from` holds its end instead.
    pub const GAP_AHEAD: u16 = FIRST + 1;
    /// Sections: the strings and files of this thread's last system call, read again.
    pub const REREAD: u16 = FIRST + 2;
    /// This thread has exited, or with a payload of the byte 1, its process runs a new program.
    pub const DEPARTURE: u16 = FIRST + 8;
    /// Added to an event's number in a record that is no hit of the stream, but starts or ends a
    /// span. A catalog's numbers are below it.
    pub const SPAN_ONLY: u16 = 0x8000;
    pub const MAX_EVENTS: u16 = FIRST - SPAN_ONLY;

    /// The event that such a record is of.
    #[inline(always)]
    pub fn span_only(event: u16) -> Option<u16> {
        (SPAN_ONLY..FIRST).contains(&event).then(|| event - SPAN_ONLY)
    }

    /// Where the layout of a record's payload is in the catalog. It is past the end for a meta
    /// record.
    #[inline(always)]
    pub fn catalog_index(event: u16) -> usize {
        span_only(event).unwrap_or(event).into()
    }
    /// The entry of a system call whose exit is an event, and is kept only for some files.
    pub const HIDDEN_ENTRY: u16 = FIRST + 3;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct GapPayload {
    pub from: u64,
    /// [`GapPayload::UNCOUNTED`] for a blind interval.
    pub count: u64,
    pub event: u32,
    /// A [`Cause`](crate::loss::Cause).
    pub cause: u32,
}

impl GapPayload {
    pub const UNCOUNTED: u64 = u64::MAX;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct SectionHeader {
    /// One of [`section`].
    pub kind: u16,
    /// Tells apart sections of one kind; see each kind.
    pub index: u16,
    /// One of [`state`].
    pub state: u16,
    /// The length of the data, without padding.
    pub len: u16,
}

const _: () = assert!(SECTION_HEADER_LEN == 8);

pub mod section {
    /// A string argument, without its NUL. `index` is the argument's position.
    pub const TEXT: u16 = 1;
    /// Where the [`LOOKUP`] before it had come to: components, leaf first, each ending in NUL.
    pub const DIRECTORY: u16 = 2;
    /// `u64` addresses, innermost first.
    pub const KERNEL_STACK: u16 = 3;
    /// `u64` addresses, innermost first.
    pub const USER_STACK: u16 = 4;
    /// Four words of user mode: the program counter, the stack pointer, the frame pointer, and the
    /// link register, for which x86 has the program counter again.
    pub const USER_REGS: u16 = 5;
    /// Memory from the user-mode stack pointer up.
    pub const STACK_COPY: u16 = 6;
    /// The task's cgroup, in the form of [`DIRECTORY`].
    pub const CGROUP_NAMES: u16 = 7;
    /// The executable's path, in the form of [`DIRECTORY`].
    pub const EXECUTABLE: u16 = 8;
    /// An [`LookupAnswer`](crate::lookup::LookupAnswer) about the file that argument `index` names.
    pub const LOOKUP: u16 = 9;
    /// As [`DIRECTORY`], but from the root of the filesystem.
    pub const IN_FILESYSTEM: u16 = 10;
    /// The whole record of the start that the kernel held for this end.
    pub const HELD_START: u16 = 15;

    // A sink needs only `TEXT` and those below.

    /// `u32` indexes into the block's frames, innermost first.
    pub const FRAMES: u16 = 16;
    /// The kernel symbol or constant string that field number `index` points at.
    pub const POINTEE: u16 = 17;
    /// The absolute path of the file that argument `index` names. If `CUT`, it is a guess.
    pub const PATH: u16 = 18;
    /// The path of the task's executable.
    pub const EXE: u16 = 19;
    /// The task's arguments, each ending in NUL.
    pub const ARGS: u16 = 20;
    /// The task's ancestors, nearest first: each a `u32` pid and a 16-byte name.
    pub const PARENTS: u16 = 21;
    /// The path of the task's cgroup.
    pub const CGROUP: u16 = 22;
    /// The id of the task's container.
    pub const CONTAINER: u16 = 23;
    /// The `u32` tid, pid and uid of the thread that the event is about.
    pub const SUBJECT: u16 = 31;
}

pub mod state {
    pub const WHOLE: u16 = 0;
    pub const CUT: u16 = 1;
    pub const UNREADABLE: u16 = 2;
}
