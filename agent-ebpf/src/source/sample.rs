//! Sampled events, and what any perf event's program knows of the code that it interrupted.

use tripline_common::loss::Cause;
use tripline_common::record::{flag, section, state};
use tripline_common::settings::feature;

use super::gap;
use crate::asm::context_u64;
use crate::cpu::{announce, counters, now, this_cpu};
use crate::map_ptr::{MapLookup, atomic_add, get, member, set};
use crate::maps::CPUS;
use crate::memory::peek;
use crate::record::draft::Draft;
use crate::scope::Hit;
use crate::settings::{has, is_x86};
use crate::task::TaskPtr;
use crate::writer::HitSource;
use crate::{BpfContext, scope, writer};

/// The context is really the kernel's `bpf_perf_event_data_kern`, which points at the registers,
/// the sample and the event. Read so, it is the same on every architecture.
pub struct Interrupt {
    context: u64,
    pub registers: u64,
    pub ip: u64,
}

impl Interrupt {
    #[inline(always)]
    pub fn of(context: BpfContext) -> Self {
        let registers = peek(context as u64, 0);
        Self { context: context as u64, registers, ip: peek(registers, setting!(kernel.regs_ip)) }
    }

    #[inline(always)]
    pub fn perf_event(&self) -> u64 {
        peek(self.context, 16)
    }

    #[inline(always)]
    pub fn is_in_kernel(&self) -> bool {
        (self.ip as i64) < 0
    }

    #[inline(always)]
    pub fn note_mode(&self, draft: Draft) {
        if self.is_in_kernel() {
            draft.add_flags(flag::KERNEL_MODE);
        }
    }

    /// The interrupted instruction, unless a whole stack follows.
    #[inline(always)]
    pub fn add_frame(&self, draft: Draft) {
        let kind = if self.is_in_kernel() { section::KERNEL_STACK } else { section::USER_STACK };
        if !has(feature::STACK)
            && let Some(room) = draft.begin_section(kind, 0)
        {
            room.cast::<u64>().write(self.ip);
            draft.advance(size_of::<u64>());
            draft.finish_section(state::WHOLE);
        }
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
extern "C" fn tl_sample(context: BpfContext) -> u32 {
    let Some(counters) = counters(this_cpu(), setting!(event.number)) else { return 0 };
    atomic_add(member!(counters, runs), 1);
    let (interrupt, hit) = (Interrupt::of(context), Hit::of_current_task());
    let perf_event = interrupt.perf_event();
    if let Some(hit) = hit {
        if has(feature::SHARES_CPUS) {
            atomic_add(member!(counters, runs_in_scope), 1);
        }
        // It follows the registers.
        let period =
            if is_x86() { context_u64::<168>(context) } else { context_u64::<272>(context) };
        let sample = SampleHit { interrupt, period };
        writer::write(context, hit, setting!(event.number), setting!(event.filter), &sample);
    }
    if is_throttled(perf_event) {
        if hit.is_none() && has(feature::SHARES_CPUS) {
            set(member!(counters, throttled_event), perf_event);
        } else {
            let hit = hit.unwrap_or(Hit::new(TaskPtr::current(), true));
            gap::report(context, hit, Cause::Throttled);
        }
    }
    0
}

/// `__perf_event_account_interrupt` marks an event so just before its last sample of this tick.
#[inline(always)]
fn is_throttled(perf_event: u64) -> bool {
    peek::<u64>(perf_event, setting!(kernel.event_interrupts)) == u64::MAX
}

/// On `sched_switch(preempt, prev, next)`. A CPU's event that other tasks' samples have had
/// throttled is blind to the scope only if one of its tasks comes to run there meanwhile.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_throttled_switch(context: BpfContext) -> u32 {
    let Some(counters) = counters(this_cpu(), setting!(event.number)) else { return 0 };
    let perf_event = get(member!(counters, throttled_event));
    if perf_event == 0 {
        return 0;
    }
    if !is_throttled(perf_event) {
        set(member!(counters, throttled_event), 0);
    } else if scope::covers(context_u64::<16>(context)) {
        set(member!(counters, throttled_event), 0);
        gap::report(context, Hit::new(TaskPtr::current(), true), Cause::Throttled);
    }
    0
}

/// On `sched_process_exec`. `begin_new_exec` removes all the perf events of a task that gains
/// privileges, which leaves it without a context for them.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_exec_drops(_: BpfContext) -> u32 {
    let context = |offset| peek::<u64>(TaskPtr::current().0, offset);
    let contexts = context(setting!(kernel.task_perf_contexts[0]))
        | context(setting!(kernel.task_perf_contexts[1]));
    if contexts == 0
        && Hit::of_current_task().is_some()
        && let Some(counters) = counters(this_cpu(), setting!(event.number))
        && let Some(cpu) = CPUS.at(this_cpu())
    {
        if get(member!(counters, dropped_at)) == 0 {
            set(member!(counters, dropped_at), now());
        }
        announce(cpu);
    }
    0
}

struct SampleHit {
    interrupt: Interrupt,
    period: u64,
}

impl HitSource for SampleHit {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        draft.payload().cast::<u64>().write(self.period);
        draft.set_payload_len(size_of::<u64>());
        self.interrupt.note_mode(draft);
    }

    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        self.interrupt.add_frame(draft);
    }
}
