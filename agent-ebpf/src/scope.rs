//! Whether a hit is in scope.

use tripline_common::settings::{feature, scope};
use tripline_common::shared::task::{IGNORED, LAUNCHING, PER_ENTRY, SERVING, TRACED};

use crate::asm::opaque;
use crate::cgroup;
use crate::maps::TASKS;
use crate::memory::peek;
use crate::settings::has;
use crate::task::Current;

/// A thread's byte in the table of tasks.
#[derive(Clone, Copy)]
pub struct Mark(*mut u8);

impl Mark {
    #[inline(always)]
    pub fn of(global_tid: u32) -> Option<Self> {
        let entry = TASKS.get_ptr_mut(global_tid / PER_ENTRY)?;
        Some(Self(
            entry.cast::<u8>().wrapping_add(opaque(global_tid as usize) % PER_ENTRY as usize),
        ))
    }

    #[inline(always)]
    pub fn get(self) -> u8 {
        // SAFETY: it points into an entry.
        unsafe { self.0.read_volatile() }
    }

    #[inline(always)]
    pub fn set(self, bits: u8) {
        // SAFETY: it points into an entry.
        unsafe { self.0.write_volatile(bits) }
    }
}

/// A hit that is in scope.
#[derive(Clone, Copy)]
pub struct Hit {
    pub task: Current,
    /// The agent's own work caused it. To wake the agent for it would cause another, for ever.
    pub echo: bool,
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
    pub fn of_current_task() -> Option<Self> {
        let task = Current::get();
        let mark = Mark::of(task.global_tid())?.get();
        covers_current(mark).then_some(Self { task, echo: mark & SERVING != 0 })
    }

    /// For an event that is about a second thread, such as the one woken.
    #[inline(always)]
    pub fn about(subject_tid: u32) -> Option<Self> {
        let task = Current::get();
        let current_tid = task.global_tid();
        let (current, subject) = (Mark::of(current_tid)?.get(), Mark::of(subject_tid)?.get());
        let echo = (current | subject) & (IGNORED | SERVING) != 0;
        let in_scope = match setting!(session.scope) {
            // Thread 0 is the idle task: between it and the agent, nothing happened to anyone.
            scope::ALL => {
                (current | subject) & IGNORED == 0
                    || current & IGNORED == 0 && current_tid != 0
                    || subject & IGNORED == 0 && subject_tid != 0
            }
            _ => subject & TRACED != 0 || covers_current(current),
        };
        in_scope.then_some(Self { task, echo })
    }
}
