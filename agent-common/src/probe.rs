//! What the programs of probes are told.

use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::watchpoint::MAX_HEAP_WATCHPOINTS;

/// The most that a USDT probe can have.
pub const MAX_ARGUMENTS: usize = 12;
/// A payload starts with the call's frame, and has a word for each argument from here on.
pub const ARGUMENTS_OFFSET: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Debug, FromZeros, IntoBytes, Immutable)]
pub struct Probe {
    pub operands: [Operand; MAX_ARGUMENTS],
    /// How many of them can be read, counting from the first.
    pub readable: u32,
    /// A mask of the arguments that point at strings.
    pub strings: u32,
    /// For each [`HeapObject`](crate::watchpoint::HeapObject), one more than the argument that it takes or lets go, or zero.
    pub arms: [u8; MAX_HEAP_WATCHPOINTS],
    pub disarms: [u8; MAX_HEAP_WATCHPOINTS],
    /// How far the stack pointer is above where it was at the function's entry.
    pub popped: u16,
    /// For Go, one more than the position in `pt_regs` of the goroutine's register.
    pub goroutine: u16,
    pub role: Role,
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
    /// Its jump to unknown code: notes the call if that has a `Landing`, and else counts it as lost.
    Escape,
    /// The same jump in a callee, for a call that was noted.
    CalleeEscape,
    /// A callee's start: forgets a call that an exception or `longjmp` ended there before.
    CalleeEntry,
    /// The instruction after a call of the function: reports a call that was noted.
    Landing,
}

impl Role {
    pub fn reports(self) -> bool {
        matches!(self, Self::Hit | Self::Return | Self::CalleeReturn | Self::Landing)
    }
}

#[repr(C)]
pub struct CallKey {
    pub frame: u64,
    /// In the initial namespace.
    pub pid: u32,
    pub event: u32,
}

/// A call that has left its function by a jump, and has yet to return.
#[repr(C)]
pub struct TailCall {
    pub return_address: u64,
    /// Whether it has passed a `CalleeEntry` since that jump.
    pub has_arrived: u64,
}

/// The bits of an address that are the same in its file and in every process.
pub const PAGE_OFFSETS: usize = 4096;
pub const WANTED_LANDINGS: usize = 16;

/// For each event.
#[repr(C)]
pub struct Landings {
    /// Whether any is at this offset in its page. That tells them from other tools' breakpoints.
    pub placed: [u8; PAGE_OFFSETS],
    /// Return addresses that lacked one, each with its process.
    pub wanted: [[u64; 2]; WANTED_LANDINGS],
}
