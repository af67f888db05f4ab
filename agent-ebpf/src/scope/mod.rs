//! Whether a hit is in scope.

pub mod cgroup;
pub mod interrupt;

use tripline_common::record::flag;
use tripline_common::settings::{feature, scope};
use tripline_common::shared::task::{IGNORED, LAUNCHING, PER_ENTRY, SERVING, TRACED};

use crate::asm::opaque;
use crate::map_ptr::{MapLookup, MapPtr, get, set};
use crate::maps::TASKS;
use crate::memory::peek;
use crate::settings::has;
use crate::task::TaskPtr;

/// A thread's byte in the table of tasks.
#[derive(Clone, Copy)]
pub struct Mark(MapPtr<u8>);

impl Mark {
    #[inline(always)]
    pub fn of(global_tid: u32) -> Option<Self> {
        let entry = TASKS.at(global_tid / PER_ENTRY)?;
        Some(Self(entry.cast::<u8>().offset(opaque(global_tid as usize) % PER_ENTRY as usize)))
    }

    #[inline(always)]
    pub fn get(self) -> u8 {
        get(self.0)
    }

    #[inline(always)]
    pub fn set(self, bits: u8) {
        set(self.0, bits)
    }

    /// It writes only a change, since another CPU may be changing the byte's other bits.
    #[inline(always)]
    pub fn update(self, bit: u8, is_set: bool) {
        let bits = self.get();
        if (bits & bit != 0) != is_set {
            self.set(bits ^ bit);
        }
    }

    #[inline(always)]
    pub fn is_serving(self) -> bool {
        self.get() & SERVING != 0
    }
}

/// The flags of a hit that is wanted only if it ends a span.
pub const FOREIGN: u16 = flag::OUTSIDE | flag::NOT_RUNNING | flag::ANONYMOUS;

/// A hit that is in scope, or that may end a span that is.
#[derive(Clone, Copy)]
pub struct Hit {
    pub task: TaskPtr,
    /// The agent's own work caused it. To wake the agent for it would cause another, for ever.
    pub echo: bool,
    /// What the record's flags start as.
    pub flags: u16,
}

#[inline(always)]
fn covers_current(mark: u8) -> bool {
    match setting!(session.scope) {
        scope::TASKS if has(feature::AT_EXEC) => mark & (TRACED | LAUNCHING) != 0,
        scope::TASKS => mark & TRACED != 0,
        scope::CGROUP | scope::UNIT => mark & IGNORED == 0 && cgroup::holds_current(),
        _ => mark & IGNORED == 0,
    }
}

/// Whether any task, given by its address, is in scope.
#[inline(always)]
pub fn covers(task: u64) -> bool {
    let Some(mark) = Mark::of(peek(task, setting!(kernel.task_pid))) else { return false };
    match setting!(session.scope) {
        scope::TASKS => mark.get() & TRACED != 0,
        scope::ALL => mark.get() & IGNORED == 0,
        _ => mark.get() & IGNORED == 0 && cgroup::cgroup_holds(task) != 0,
    }
}

impl Hit {
    #[inline(always)]
    pub fn new(task: TaskPtr, echo: bool) -> Self {
        Self { task, echo, flags: 0 }
    }

    #[inline(always)]
    pub fn of_current_task() -> Option<Self> {
        let task = TaskPtr::current();
        let mark = Mark::of(task.global_tid())?.get();
        let flags = match covers_current(mark) {
            true => 0,
            false if has(feature::ENDS_SPANS) => FOREIGN,
            false => return None,
        };
        let flags = flags | interrupt::context(task);
        Some(Self { task, echo: mark & (SERVING | IGNORED) != 0, flags })
    }

    /// A hit that belongs to a thread that is not running. `task` is a typed pointer.
    #[inline(always)]
    pub fn of_other_task(task: TaskPtr) -> Option<Self> {
        let tid = task.global_tid();
        let mark = Mark::of(tid)?.get();
        let is_covered = match setting!(session.scope) {
            scope::ALL => mark & IGNORED == 0 && tid != 0,
            _ => mark & TRACED != 0,
        };
        is_covered.then_some(Self { task, echo: mark & SERVING != 0, flags: flag::NOT_RUNNING })
    }

    /// The hit of an event that is about a second thread, such as the one woken.
    #[inline(always)]
    pub fn about(subject_tid: u32) -> Option<Self> {
        let task = TaskPtr::current();
        let current_tid = task.global_tid();
        let (current, subject) = (Mark::of(current_tid)?.get(), Mark::of(subject_tid)?.get());
        let echo = (current | subject) & (IGNORED | SERVING) != 0;
        let (has_task, has_subject) = match setting!(session.scope) {
            // Thread 0 is the idle task: between it and the agent, nothing happened to anyone.
            scope::ALL => (
                current & IGNORED == 0 && (current_tid != 0 || subject & IGNORED == 0),
                subject & IGNORED == 0 && (subject_tid != 0 || current & IGNORED == 0),
            ),
            _ => (covers_current(current), subject & TRACED != 0),
        };
        let outside = u16::from(!has_task) * flag::TASK_OUTSIDE
            + u16::from(!has_subject) * flag::SUBJECT_OUTSIDE;
        if outside == flag::OUTSIDE && !has(feature::ENDS_SPANS) {
            return None;
        }
        let flags = flags_about(outside.into()) as u16;
        let is_wanted = flags & flag::OUTSIDE != flag::OUTSIDE || has(feature::ENDS_SPANS);
        is_wanted.then_some(Self { task, echo, flags })
    }
}

/// Completes the flags of a hit that has a subject.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn flags_about(outside: u32) -> u32 {
    let task = TaskPtr::current();
    let context = interrupt::context(task);
    let mut flags = outside as u16 | context;
    if has(feature::ACTS_ON_SUBJECT) && interrupt::is_bystander(task, context) {
        flags |= flag::NOT_RUNNING | flag::ANONYMOUS;
        // Where everything is in scope, so are interrupts.
        if setting!(session.scope) != scope::ALL || flags & flag::SUBJECT_OUTSIDE != 0 {
            flags |= flag::TASK_OUTSIDE;
        }
    }
    if flags & flag::OUTSIDE == flag::OUTSIDE { flags | FOREIGN } else { flags }.into()
}
