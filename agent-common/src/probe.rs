//! What the programs of probes are told.

use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::watch::MAX_HEAP_WATCHES;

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
    /// For each [`Held`](crate::watch::Held), one more than the argument that it takes or lets go, or zero.
    pub arms: [u8; MAX_HEAP_WATCHES],
    pub disarms: [u8; MAX_HEAP_WATCHES],
    /// How far the stack pointer is above where it was at the function's entry.
    pub popped: u64,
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
