//! Whether a hit happened in an interrupt, and so perhaps on top of an unrelated task.

use tripline_common::record::{Header, flag};
use tripline_common::settings::feature;

use crate::cpu::this_cpu;
use crate::map_ptr::{MapLookup, MapPtr, get, member, set};
use crate::maps::CPUS;
use crate::memory::{load, peek};
use crate::settings::has;
use crate::task::{TaskPtr, UserRegisters, set_identity};

/// The kernel's `SOFTIRQ_OFFSET`, the bit that `in_serving_softirq` tests.
const SERVING_SOFTIRQ: u32 = 1 << 8;

/// Puts the interrupt in the place of the task that it happened on top of.
#[inline(always)]
pub fn identify(header: MapPtr<Header>) {
    set_identity(
        header,
        [0, 0, u32::MAX],
        [*b"<interru", *b"pt>\0\0\0\0\0"].map(u64::from_ne_bytes),
    );
}

/// The kind of interrupt that is being served: `flag::HARDIRQ`, `flag::SOFTIRQ` or zero.
#[inline(always)]
pub fn context(task: TaskPtr) -> u16 {
    let hardirq_mask = setting!(span.hardirq_mask);
    let count = match setting!(span.task_cfs_rq) {
        _ if !has(feature::IN_INTERRUPTS) => return 0,
        0 => load(task.0, setting!(span.preempt_count) as u32),
        _ => per_cpu_count(),
    };
    // Without branches, which the verifier would follow through the rest of the program.
    let is_hard = (count & hardirq_mask).wrapping_neg() >> 31;
    let is_soft = ((count & SERVING_SOFTIRQ) / SERVING_SOFTIRQ) & !is_hard;
    is_hard as u16 * flag::HARDIRQ + is_soft as u16 * flag::SOFTIRQ
}

/// A program cannot name a per-CPU variable on every kernel, but the running task leads to this
/// CPU's run queue, and BTF gives the distance from there.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn per_cpu_count() -> u32 {
    let Some(cpu) = CPUS.at(this_cpu()) else { return 0 };
    let address = member!(cpu, preempt_count);
    if get(address) == 0 {
        let cfs_rq = peek(TaskPtr::current().0, setting!(span.task_cfs_rq));
        let rq: u64 = peek(cfs_rq, setting!(span.cfs_rq_rq));
        set(address, rq.wrapping_add_signed(setting!(span.preempt_count).into()));
    }
    peek(get(address), 0)
}

/// Whether the task only happened to be running. A softirq inside a system call may be the call's
/// own work, as when it sends to a loopback socket, and a kernel thread may exist to run softirqs.
#[inline(always)]
pub fn is_bystander(task: TaskPtr, context: u16) -> bool {
    context == flag::HARDIRQ
        || context == flag::SOFTIRQ
            && load::<u64>(task.0, setting!(kernel.task_mm)) != 0
            && (UserRegisters::of(task.0).get::<u32>(setting!(kernel.regs_syscall)) as i32) < 0
}
