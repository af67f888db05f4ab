//! Carries a watchpoint's variable through forks, and ends it at an exec or an exit.

use aya_ebpf::bindings::BPF_ANY;
use tripline_common::loss::Cause;
use tripline_common::watchpoint::{WatchedVariable, is};

use super::{heap, key, watchpoint_is};
use crate::BpfContext;
use crate::asm::context_u64;
use crate::maps::VARIABLES;
use crate::memory::peek;
use crate::record::paths::PATH_DENTRY;
use crate::scope::Hit;
use crate::source::gap;
use crate::task::TaskPtr;

/// On `sched_wakeup_new`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_watch_fork(context: BpfContext) -> u32 {
    let task = TaskPtr::current().0;
    let (parent, child) = (key(task), key(context_u64::<0>(context)));
    if parent.pid == child.pid {
        return 0;
    }
    let _ = VARIABLES.remove(child);
    // SAFETY: the value is copied at once.
    if let Some(&variable) = unsafe { VARIABLES.get(parent) }
        && setting!(watchpoint.heap) == 0
        && VARIABLES
            .insert(child, WatchedVariable { program: program(task), ..variable }, BPF_ANY.into())
            .is_err()
    {
        report_end(context);
    }
    0
}

/// On `sched_process_exec`. A child that runs another program takes nothing worth watching with it.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_watch_exec(context: BpfContext) -> u32 {
    let task = TaskPtr::current().0;
    if forget(task).is_some_and(|was| was == 0 || was == program(task)) {
        report_end(context);
    }
    0
}

/// On `sched_process_exit`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_watch_exit(_: BpfContext) -> u32 {
    let task = TaskPtr::current().0;
    if peek::<u32>(peek(task, setting!(kernel.task_signal)), setting!(kernel.signal_live)) == 0 {
        forget(task);
    }
    0
}

/// Returns the variable's `program`, if the process had one.
#[inline(always)]
fn forget(task: u64) -> Option<u64> {
    let key = key(task);
    heap::release_process(key.pid);
    // SAFETY: the word is copied at once.
    let program = unsafe { VARIABLES.get(key) }?.program;
    let _ = VARIABLES.remove(key);
    Some(program)
}

#[inline(always)]
fn program(task: u64) -> u64 {
    let file = peek(peek(task, setting!(kernel.task_mm)), setting!(kernel.mm_exe_file));
    peek(file, setting!(kernel.file_path) + PATH_DENTRY)
}

#[inline(always)]
fn report_end(context: BpfContext) {
    if watchpoint_is(is::NAMED)
        && let Some(hit) = Hit::of_current_task()
    {
        gap::report(context, hit, Cause::Disarmed);
    }
}
