//! The settings of a probe's programs, and the maps by which they follow a function's calls.

use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::watchpoint::MAX_HEAP_WATCHPOINTS;

/// The most arguments that a USDT probe can have.
pub const MAX_ARGUMENTS: usize = 12;
/// A payload starts with the call's id, and has a word for each argument from here on.
pub const ARGUMENTS_OFFSET: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Debug, FromZeros, IntoBytes, Immutable)]
pub struct Probe {
    pub operands: [Operand; MAX_ARGUMENTS],
    /// How many of them can be read, counting from the first.
    pub readable: u32,
    /// A mask of the arguments that point at strings.
    pub strings: u32,
    /// For each [`HeapObject`](crate::watchpoint::HeapObject), these give one more than the position
    /// of the argument that points at the object to watch or to release, or else zero.
    pub arms: [u8; MAX_HEAP_WATCHPOINTS],
    pub disarms: [u8; MAX_HEAP_WATCHPOINTS],
    /// What must be added to the stack pointer to give the one at the function's entry.
    pub to_entry: i16,
    /// For Go, one more than the position in `pt_regs` of the goroutine's register.
    pub goroutine: u16,
    pub role: Role,
    pub tracking: Tracking,
    /// The number of the return probe under which the function's calls are tracked.
    pub return_event: u16,
    /// Whether the function's calling convention has callee-saved registers.
    pub preserves_registers: u16,
}

/// A probe's part in giving a call's entry and return one id.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, FromZeros, IntoBytes, Immutable)]
pub enum Tracking {
    /// The id is simply the frame.
    Off = 0,
    Entry,
    Return,
    /// Another probe on the same instruction has just found the id.
    Repeat,
}

/// `base + index * scale + constant`, or what memory holds at that address.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromZeros, IntoBytes, Immutable)]
pub struct Operand {
    pub constant: i64,
    /// One more than a register's position among the words of `pt_regs`, or zero.
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    pub is_in_memory: u8,
    pub size: u16,
    pub is_signed: u16,
}

/// What a probe on one instruction does. All but `Hit` follow a call through its tail calls.
///
/// The kernel runs the probes on one instruction newest first, and they are placed in this order.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromZeros, IntoBytes, Immutable)]
pub enum Role {
    /// Reports every hit.
    Hit = 0,
    /// The function's own `ret`: reports it, and forgets the call.
    Return,
    /// The `ret` of a function that it jumps to: reports a call that was noted.
    CalleeReturn,
    /// Its jump to such a function: notes the call.
    Jump,
    /// Its jump to its own start: notes the call, so that the entry is not taken for a new one.
    SelfJump,
    /// Its jump to unknown code: notes the call if that has a `ReturnSite`, or counts it as lost.
    UnknownJump,
    /// The same jump in a callee, for a call that was noted.
    CalleeUnknownJump,
    /// A callee's jump to the start of another, or of the function: marks a noted call as jumping.
    CalleeJump,
    /// A callee's start: forgets a call that an exception or `longjmp` ended there before.
    CalleeEntry,
    /// The call before a `ReturnSite`: forgets an earlier call from there that never returned.
    CallSite,
    /// The instruction after a call of the function: reports a call that was noted.
    ReturnSite,
}

impl Role {
    pub fn reports(self) -> bool {
        matches!(self, Self::Hit | Self::Return | Self::CalleeReturn | Self::ReturnSite)
    }
}

#[repr(C)]
pub struct CallKey {
    pub frame: u64,
    /// The process's id in the initial namespace.
    pub pid: u32,
    pub event: u32,
}

/// A call that has left its function by a jump, and has yet to return.
#[repr(C)]
pub struct TailCall {
    pub return_address: u64,
    /// A digest of the callee-saved registers.
    pub saved_registers: u64,
    /// One of [`progress`].
    pub progress: u64,
}

/// What a [`TailCall`] did last.
pub mod progress {
    /// It left its function for a known callee.
    pub const LEFT: u64 = 0;
    /// It made a jump that may lead back to its function's start.
    pub const JUMPING: u64 = 1;
    /// It passed a callee's start.
    pub const ARRIVED: u64 = 2;
}

/// What is known of the calls of one function in one frame.
#[repr(C)]
pub struct CallFrame {
    /// The key in `OPEN_CALLS` of the open call whose id is the frame itself, or zero.
    pub open: u64,
    /// Whether a return has shown that fibers share the frame.
    pub is_shared: u64,
    /// Whether a return has had its entry's callee-saved registers.
    pub has_matched: u64,
    /// What the latest hit was given, for other probes on its instruction.
    pub last_id: u64,
    pub last_is_unpaired: u64,
}

/// The calls without a return that have one frame, return address and set of callee-saved registers.
#[repr(C)]
pub struct OpenCalls {
    pub count: u64,
    /// The id of the latest, or zero once one has returned.
    pub latest_id: u64,
    /// Whether the next return may be that of an earlier call than the latest.
    pub has_twin: u64,
    /// Digests of the callers' stack at the latest entry, innermost first.
    pub stack: [u64; STACK_WINDOWS],
}

pub const STACK_WINDOWS: usize = 8;

/// The bits of an address that are the same in its file and in every process.
pub const PAGE_OFFSETS: usize = 4096;
pub const WANTED_SITES: usize = 16;

/// One event's probes on return addresses.
#[repr(C)]
pub struct ReturnSiteTable {
    /// Whether any is at this offset in its page. That tells them from other tools' breakpoints.
    pub placed: [u8; PAGE_OFFSETS],
    /// Return addresses that lacked one, each with its process.
    pub wanted: [[u64; 2]; WANTED_SITES],
}
