//! The fields of Perfetto's messages that are used.

pub use crate::output::protobuf::ProtoMessage;

impl ProtoMessage<'_> {
    /// Appends a `TracePacket` to a `Trace`.
    #[inline]
    pub fn packet(&mut self, write: impl FnOnce(&mut Self)) {
        self.nested(1, |packet| {
            packet.number(packet::SEQUENCE, 1);
            write(packet);
        });
    }
}

pub mod packet {
    pub const FTRACE_EVENTS: u64 = 1;
    pub const CLOCK_SNAPSHOT: u64 = 6;
    pub const TIMESTAMP: u64 = 8;
    pub const SEQUENCE: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const SYSTEM_INFO: u64 = 45;
    pub const TRACK_DESCRIPTOR: u64 = 60;
}

pub mod clock {
    pub const CLOCKS: u64 = 1;
    pub const ID: u64 = 1;
    pub const TIMESTAMP: u64 = 2;
    pub const REALTIME: u64 = 1;
    pub const MONOTONIC: u64 = 3;
    pub const BOOTTIME: u64 = 6;
}

pub mod system {
    pub const UTSNAME: u64 = 1;
    pub const SYSNAME: u64 = 1;
    pub const RELEASE: u64 = 3;
    pub const MACHINE: u64 = 4;
}

pub mod track {
    pub const UUID: u64 = 1;
    pub const NAME: u64 = 2;
    pub const PROCESS: u64 = 3;
    pub const THREAD: u64 = 4;
    pub const PARENT: u64 = 5;
    pub const COUNTER: u64 = 8;
    /// In a process's descriptor and in a thread's.
    pub const PID: u64 = 1;
    pub const TID: u64 = 2;
    pub const THREAD_NAME: u64 = 5;
    pub const PROCESS_NAME: u64 = 6;
}

pub mod event {
    pub const ANNOTATIONS: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const TRACK: u64 = 11;
    pub const NAME: u64 = 23;
    pub const COUNTER_VALUE: u64 = 30;
    pub const DOUBLE_COUNTER_VALUE: u64 = 44;
    pub const CALLSTACK: u64 = 55;

    pub const SLICE_BEGIN: u64 = 1;
    pub const SLICE_END: u64 = 2;
    pub const INSTANT: u64 = 3;
    pub const COUNTER: u64 = 4;
}

pub mod callstack {
    pub const FRAMES: u64 = 1;
    pub const FUNCTION: u64 = 1;
    pub const FILE: u64 = 2;
    pub const LINE: u64 = 3;
}

pub mod annotation {
    pub const BOOL: u64 = 2;
    pub const UNSIGNED: u64 = 3;
    pub const SIGNED: u64 = 4;
    pub const DOUBLE: u64 = 5;
    pub const STRING: u64 = 6;
    pub const POINTER: u64 = 7;
    pub const NAME: u64 = 10;
    pub const ENTRIES: u64 = 11;
    pub const ARRAY_VALUES: u64 = 12;
}

pub mod ftrace {
    pub const CPU: u64 = 1;
    pub const EVENT: u64 = 2;
    pub const TIMESTAMP: u64 = 1;
    pub const PID: u64 = 2;
    pub const SCHED_SWITCH: u64 = 4;
    pub const SCHED_WAKEUP: u64 = 17;
    pub const SCHED_WAKING: u64 = 20;
    pub const PREV_PID: u64 = 2;
    pub const NEXT_PID: u64 = 6;
}
