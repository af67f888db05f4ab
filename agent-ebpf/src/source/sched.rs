//! The starts and ends of `sched:runqueue` and `sched:offcpu`, and `sched:thread_killed`, each as a
//! hit of the thread itself.

use tripline_common::shared::task::{IGNORED, PREEMPTED, SERVING};
use tripline_common::span::{Killed, Runnable, SwitchIn, SwitchOut, cause, task_state};

use crate::asm::context_u64;
use crate::memory::{load, peek};
use crate::record::draft::Draft;
use crate::scope::{Hit, Mark};
use crate::task::{TaskPtr, name_of};
use crate::writer::HitSource;
use crate::{BpfContext, writer};

/// The kernel's `TASK_DEAD` and `TASK_NOLOAD`.
const DEAD: u32 = 0x80;
const NO_LOAD: u32 = 0x400;

#[inline(always)]
fn write<T>(context: BpfContext, hit: Hit, cpu: Option<u32>, payload: impl Fn() -> T) {
    let (event, filter) = (setting!(event.number), setting!(event.filter));
    writer::write(context, hit, event, filter, &Payload { cpu, payload });
}

/// The agent's own switches are in the trace of the task on the other side.
#[inline(always)]
fn echoing(hit: Hit, other: TaskPtr) -> Hit {
    let mark = Mark::of(other.global_tid()).map_or(0, Mark::get);
    Hit { echo: hit.echo || mark & (IGNORED | SERVING) != 0, ..hit }
}

/// On `sched_wakeup(task)` and `sched_wakeup_new(task)`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "tp_btf/sched_wakeup")]
extern "C" fn tl_runnable(context: BpfContext) -> u32 {
    let task = TaskPtr(context_u64::<0>(context));
    let Some(hit) = Hit::of_other_task(task) else { return 0 };
    // `try_to_wake_up` also traces a task that was about to sleep, and is still running or waiting.
    let was_preempted = Mark::of(task.global_tid()).is_some_and(|mark| mark.get() & PREEMPTED != 0);
    if !was_preempted && peek::<u32>(task.0, setting!(span.task_on_cpu)) as u8 == 0 {
        let cpu = load(task.0, setting!(span.task_cpu));
        write(context, echoing(hit, TaskPtr::current()), Some(cpu), || {
            runnable(task, setting!(span.variant))
        });
    }
    0
}

#[inline(always)]
fn runnable(task: TaskPtr, cause: u32) -> Runnable {
    Runnable { cause, prio: load::<u32>(task.0, setting!(span.task_prio)) as i32 }
}

/// On `sched_switch(preempt, prev, next, prev_state)`, whose last argument came with Linux 5.18.
#[unsafe(no_mangle)]
#[unsafe(link_section = "tp_btf/sched_switch")]
extern "C" fn tl_switch_out(context: BpfContext) -> u32 {
    let Some(hit) = Hit::of_current_task().filter(|hit| hit.task.global_tid() != 0) else {
        return 0;
    };
    let hit = echoing(hit, TaskPtr(context_u64::<16>(context)));
    // A pending signal keeps a task runnable after `__schedule` has read the state to trace.
    let now: u32 = load(hit.task.0, setting!(span.task_state));
    let is_runnable = context_u64::<0>(context) as u8 != 0 || now == task_state::RUNNING;
    if setting!(span.variant) == cause::PREEMPTION {
        if let Some(mark) = Mark::of(hit.task.global_tid()) {
            mark.update(PREEMPTED, is_runnable);
        }
        if is_runnable {
            write(context, hit, None, || runnable(hit.task, cause::PREEMPTION));
        }
    } else if is_runnable || now & DEAD == 0 {
        // By now a waker may have overwritten the task's own state.
        let traced =
            if setting!(last_argument) < 3 { now } else { context_u64::<24>(context) as u32 };
        let state = if is_runnable { task_state::RUNNING } else { reported(traced) };
        write(context, hit, None, || SwitchOut { state });
    }
    0
}

/// The state of a task that is not runnable, as `ps` would show it.
#[inline(always)]
fn reported(state: u32) -> u32 {
    match state & (DEAD - 1) {
        _ if state & NO_LOAD != 0 => task_state::IDLE,
        0 => task_state::INTERRUPTIBLE,
        bits => bits & bits.wrapping_neg(),
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "tp_btf/sched_switch")]
extern "C" fn tl_switch_in(context: BpfContext) -> u32 {
    if let Some(hit) = Hit::of_other_task(TaskPtr(context_u64::<16>(context))) {
        let prev = TaskPtr::current();
        write(context, echoing(hit, prev), None, || SwitchIn {
            prev_comm: name_of(prev.0),
            reserved: 0,
            prev_pid: prev.global_tid(),
        });
    }
    0
}

/// On `sched_process_exit(task)`, before which `do_exit` has stored the status for `wait`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "tp_btf/sched_process_exit")]
extern "C" fn tl_killed(context: BpfContext) -> u32 {
    let status: u32 = peek(context_u64::<0>(context), setting!(span.task_exit_code));
    // The low byte has the signal and the core flag. A kernel thread may exit with an errno.
    if (1..=0xff).contains(&status)
        && let Some(hit) = Hit::of_current_task()
    {
        write(context, hit, None, || Killed { sig: status & 0x7f });
    }
    0
}

struct Payload<F> {
    /// The CPU that the thread waits for, if it may not be this one.
    cpu: Option<u32>,
    payload: F,
}

impl<T, F: Fn() -> T> HitSource for Payload<F> {
    #[inline(always)]
    fn cpu(&self) -> Option<u32> {
        self.cpu
    }

    #[inline(always)]
    fn describe(&self, draft: Draft) {
        draft.payload().cast::<T>().write((self.payload)());
        draft.set_payload_len(size_of::<T>());
    }
}
