//! What the programs of watchpoints are told, and what they keep.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The longest watched variable: four debug registers of eight bytes each.
pub const MAX_LEN: usize = 32;
/// The most watchpoints that probes can arm on heap objects.
pub const MAX_HEAP_WATCHPOINTS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct WatchpointSettings {
    /// The watched address, or zero when each process has its own.
    pub address: u64,
    /// The value's length. It is zero for an execute breakpoint, which has no value.
    pub len: u32,
    /// Bits from [`is`].
    pub flags: u16,
    /// One more than its index among the [`HeapObject`], or zero.
    pub heap: u16,
}

pub mod is {
    /// It covers a process only while that has a [`WatchedVariable`](super::WatchedVariable).
    pub const NAMED: u16 = 1;
    pub const IN_KERNEL: u16 = 1 << 1;
    /// It has several slots, and one instruction can hit more than one.
    pub const SPREAD: u16 = 1 << 2;
    /// The program's own reads add to the kernel's count of its hits.
    pub const SELF_COUNTING: u16 = 1 << 3;
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct VariableKey {
    /// The process in the agent's PID namespace, or zero for the kernel.
    pub pid: u32,
    pub event: u32,
}

/// A watched variable in one process.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct WatchedVariable {
    pub address: u64,
    /// The [`HeapObject::live`] that it was armed for.
    pub serial: u64,
    /// In a process that inherited the watchpoint, the dentry of its executable.
    pub program: u64,
    /// Whether `value` is known.
    pub known: u64,
    pub value: [u64; MAX_LEN / 8],
}

/// The object that a probe has chosen for a watchpoint.
#[repr(C)]
pub struct HeapObject {
    /// How many probes are trying to choose one.
    pub claims: u64,
    /// How many have been chosen.
    pub serial: u64,
    /// Equal to `serial` until a probe releases the object, and then zero.
    pub live: u64,
    pub object: u64,
    pub pid: u64,
    /// When the first that the agent has not seen was chosen, or zero.
    pub unseen_since: u64,
}
