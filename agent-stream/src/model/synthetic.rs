//! Events that Tripline makes from the kernel's, so that each belongs to the task that it is about.

use std::mem::offset_of;

use strum::IntoEnumIterator;
use tripline_common::record::COMM_LEN;
use tripline_common::span::{
    Completion, DISK_NAME_LEN, Issue, Killed, Runnable, SwitchIn, SwitchOut, cause, task_state,
};

use super::catalog::{EventKind, EventType, Field, Place, Type};

/// The field that a request's issue and its completion have in common.
pub const REQUEST: &str = "request";

const CAUSES: [(u32, &str); 3] =
    [(cause::WAKEUP, "wakeup"), (cause::NEW, "new"), (cause::PREEMPTION, "preemption")];

/// The letters are those of `ps`.
pub const STATES: [(u32, &str); 7] = [
    (task_state::RUNNING, "R"),
    (task_state::INTERRUPTIBLE, "S"),
    (task_state::UNINTERRUPTIBLE, "D"),
    (task_state::STOPPED, "T"),
    (task_state::TRACED, "t"),
    (task_state::PARKED, "P"),
    (task_state::IDLE, "I"),
];

/// The values of `enum req_op` that have had one number since Linux 5.10.
const OPERATIONS: [(u32, &str); 8] = [
    (0, "read"),
    (1, "write"),
    (2, "flush"),
    (3, "discard"),
    (5, "secure_erase"),
    (9, "write_zeroes"),
    (34, "driver_in"),
    (35, "driver_out"),
];

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumIter, strum::IntoStaticStr)]
pub enum Synthetic {
    #[strum(serialize = "sched:runqueue_entry")]
    RunqueueEntry,
    #[strum(serialize = "sched:runqueue_exit")]
    RunqueueExit,
    #[strum(serialize = "sched:offcpu_entry")]
    OffcpuEntry,
    #[strum(serialize = "sched:offcpu_exit")]
    OffcpuExit,
    #[strum(serialize = "sched:thread_killed")]
    ThreadKilled,
    #[strum(serialize = "block:request_entry")]
    RequestEntry,
    #[strum(serialize = "block:request_exit")]
    RequestExit,
}

impl Synthetic {
    pub fn named(name: &str) -> Option<Self> {
        Self::iter().find(|event| event.name() == name)
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_of_scheduler(self) -> bool {
        !matches!(self, Self::RequestEntry | Self::RequestExit)
    }

    pub fn event_type(self) -> EventType {
        let field = |name: &str, offset: usize, size: usize, ty| Field {
            name: name.into(),
            place: Place::Fixed { offset: offset as u16, size: size as u16 },
            ty,
        };
        let one_of = |variants: &[(u32, &str)]| Type::Enum {
            signed: false,
            variants: variants.iter().map(|&(value, name)| (value.into(), name.into())).collect(),
        };
        let (signed, unsigned) = (Type::Int { signed: true }, Type::Int { signed: false });
        let fields = match self {
            Self::RunqueueEntry => vec![
                field("cause", offset_of!(Runnable, cause), 4, one_of(&CAUSES)),
                field("prio", offset_of!(Runnable, prio), 4, signed),
            ],
            Self::OffcpuEntry => {
                vec![field("state", offset_of!(SwitchOut, state), 4, one_of(&STATES))]
            }
            Self::RunqueueExit | Self::OffcpuExit => vec![
                field("prev_comm", offset_of!(SwitchIn, prev_comm), COMM_LEN, Type::Text),
                field("prev_pid", offset_of!(SwitchIn, prev_pid), 4, signed),
            ],
            Self::ThreadKilled => vec![field("sig", offset_of!(Killed, sig), 4, signed)],
            Self::RequestEntry => vec![
                field("disk", offset_of!(Issue, disk), DISK_NAME_LEN, Type::Text),
                field("op", offset_of!(Issue, op), 4, one_of(&OPERATIONS)),
                field("sector", offset_of!(Issue, sector), 8, unsigned.clone()),
                field("bytes", offset_of!(Issue, bytes), 4, unsigned),
                field(REQUEST, offset_of!(Issue, request), 8, Type::Pointer),
            ],
            Self::RequestExit => vec![
                field("failed", offset_of!(Completion, failed), 1, Type::Bool),
                field(REQUEST, offset_of!(Completion, request), 8, Type::Pointer),
            ],
        };
        EventType { name: self.name().into(), kind: EventKind::Synthetic, fields }
    }
}
