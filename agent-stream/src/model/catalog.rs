//! Everything needed to decode a stream, with no help from the local host.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub host: String,
    pub boot_id: String,
    pub kernel: String,
    /// The architecture, as `uname -m` gives it.
    pub arch: String,
    /// Whether the user asked to see each event's uid.
    pub show_uid: bool,
    /// Whether any event was asked for its call stack.
    pub stacks: bool,
    /// A record's event number is an index into these.
    pub events: Vec<EventType>,
    pub narrowing: Narrowing,
}

/// Which hits a capture left out on purpose, since a span that lacks its end would take another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Narrowing {
    pub tasks: bool,
    pub cpus: bool,
    /// The names of the events that had a filter.
    pub filtered: Vec<String>,
    /// The spans that have their ends all the same, as `START(KEY)..END(KEY)`.
    pub followed: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventType {
    /// The name is unique in its catalog.
    pub name: String,
    pub kind: EventKind,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EventKind {
    /// The payload is the kernel's entry without its first [`TRACEPOINT_PREFIX`] bytes.
    Tracepoint(Tracepoint),
    /// The payload is one `u64` for each argument.
    SyscallEnter(Tracepoint),
    /// The payload is `ret`, an `i64`.
    SyscallExit(Tracepoint),
    /// A watchpoint. Its fields are `addr`, and for a data watchpoint `old` and `new`.
    Breakpoint,
    /// `function` is the same for an entry probe and its return probe.
    Probe {
        function: String,
        is_return: bool,
        /// Where the payload has a `u64` that is equal at a call's entry and its return, and that
        /// no other live call in the process has. `None` at a marker or inside a function.
        frame: Option<u16>,
    },
    /// A sampled event, whose one field is `period`.
    Sampled,
    /// One of Tripline's own, such as the start or the end of a span.
    Synthetic,
}

/// The bytes of common fields that a program cannot read, and a payload lacks.
pub const TRACEPOINT_PREFIX: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tracepoint {
    pub system: String,
    pub name: String,
    /// The text of its `format` file.
    pub format: String,
}

impl EventKind {
    pub fn tracepoint(&self) -> Option<&Tracepoint> {
        match self {
            Self::Tracepoint(tracepoint)
            | Self::SyscallEnter(tracepoint)
            | Self::SyscallExit(tracepoint) => Some(tracepoint),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub place: Place,
    pub ty: Type,
}

/// Where a field's bytes are. Offsets count from the start of the payload.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    Fixed {
        offset: u16,
        size: u16,
    },
    /// A `u32` here holds a length (high half) and an offset that counts [`TRACEPOINT_PREFIX`].
    DataLoc {
        offset: u16,
    },
    /// The same, with an offset from the end of that `u32`.
    RelLoc {
        offset: u16,
    },
    /// The record's `TEXT` section with this index.
    Text {
        index: u16,
    },
    /// `width` bits, from bit `shift` of the little-endian integer of up to 8 bytes at `offset`.
    /// The value is unknown when the record's payload ends before it, as with `Fixed`.
    Bits {
        offset: u16,
        shift: u8,
        width: u8,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Type {
    Int {
        signed: bool,
    },
    /// A system call's result: a signed integer, where -4095 to -1 are errnos.
    SyscallResult,
    Bool,
    Float,
    Pointer,
    Enum {
        signed: bool,
        variants: Vec<(i64, String)>,
    },
    /// A string, which ends at its first NUL if it has one.
    Text,
    Array {
        element_size: u8,
        signed: bool,
    },
    CpuMask,
}
