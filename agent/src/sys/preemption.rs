//! Finds out by trial whether a task can be preempted while it is in the kernel.
//!
//! A thread that moves itself to another CPU wakes its own CPU's stopper, which outranks it, and
//! then waits for it (`affine_move_task`). A kernel that preempts, lazily or not, switches at the
//! wakeup. One that does not gets as far as the wait, and so counts no involuntary switch.

use std::mem::zeroed;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Other tasks can add an involuntary switch to a move, but never take one away.
const MOVES: usize = 6;

/// Whether it can, or `None` where a thread cannot move: on one CPU, or under a filter of system
/// calls.
pub fn kernel_preempts() -> Option<bool> {
    // A thread of its own, so that no other loses its affinity.
    std::thread::Builder::new().spawn(try_moves).ok()?.join().ok()?
}

fn try_moves() -> Option<bool> {
    let here = sched_getcpu();
    // An agent that is held to one CPU borrows one of init's, which are not the isolated ones.
    let there = [None, Some(Pid::INIT)].into_iter().find_map(|task| {
        let allowed = sched_getaffinity(task).ok()?;
        (0..CpuSet::MAX_CPU).find(|&cpu| cpu != here && allowed.is_set(cpu))
    })?;
    move_to(here)?;
    for cpu in [there, here].into_iter().cycle().take(MOVES) {
        let (voluntary, involuntary) = switches()?;
        move_to(cpu)?;
        let after = switches()?;
        if after.0 > voluntary && after.1 == involuntary {
            return Some(false);
        }
    }
    Some(true)
}

fn move_to(cpu: usize) -> Option<()> {
    let mut only = CpuSet::new();
    (cpu < CpuSet::MAX_CPU).then(|| only.set(cpu))?;
    sched_setaffinity(None, &only).ok()
}

/// The calling thread's counts of voluntary and involuntary context switches.
fn switches() -> Option<(i64, i64)> {
    // SAFETY: the structure is plain integers, and the kernel writes only to it.
    unsafe {
        let mut usage: libc::rusage = zeroed();
        (libc::getrusage(libc::RUSAGE_THREAD, &mut usage) == 0)
            .then_some((usage.ru_nvcsw, usage.ru_nivcsw))
    }
}
