//! The numbers of the `perf.data` format that the kernel's own headers do not define.

pub mod generic_events;
pub mod task_record;

pub const MAGIC: [u8; 8] = *b"PERFILE2";
/// The second word of a stream that was written to a pipe, and so has no table of contents.
pub const PIPE_HEADER_LEN: u64 = 16;
/// Starts the section that holds tracepoints' formats.
pub const TRACING_MAGIC: [u8; 10] = *b"\x17\x08\x44tracing";

/// Records that perf writes itself, beside the kernel's.
pub mod record {
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE: u32 = 71;
    pub const EVENT_UPDATE: u32 = 78;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// The kind of `EVENT_UPDATE` that names an event.
pub const UPDATE_NAME: u64 = 2;

pub mod feature {
    pub const TRACING_DATA: u64 = 1;
    pub const BUILD_ID: u64 = 2;
    pub const HOSTNAME: u64 = 3;
    pub const OS_RELEASE: u64 = 4;
    pub const ARCH: u64 = 6;
    pub const EVENT_DESC: u64 = 12;
    pub const DIR_FORMAT: u64 = 24;
    pub const CLOCK_DATA: u64 = 29;
}

/// The section in which an imported tracepoint or watchpoint has its `u64` period, if perf did not
/// sample every hit. Recordings never hold it.
pub const PERIOD_SECTION: u16 = 48;
