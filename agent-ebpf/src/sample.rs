//! Sampled events, and what any perf event's program knows of the code that it interrupted.

use tripline_common::record::{GapPayload, flag, section, state};
use tripline_common::settings::feature;

use crate::asm::{atomic_add, context_u64};
use crate::draft::Draft;
use crate::memory::{member, peek};
use crate::scope::Hit;
use crate::settings::{has, is_x86};
use crate::task::Current;
use crate::writer::{self, Source, this_cpu};
use crate::{Context, gap};

/// The context is really the kernel's `bpf_perf_event_data_kern`, which points at the registers,
/// the sample and the event. Read so, it is the same on every architecture.
pub struct Interrupt {
    context: u64,
    pub registers: u64,
    pub ip: u64,
}

impl Interrupt {
    #[inline(always)]
    pub fn of(context: Context) -> Self {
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
            draft.header().flags |= flag::KERNEL_MODE;
        }
    }

    /// The interrupted instruction, unless a whole stack follows.
    #[inline(always)]
    pub fn add_frame(&self, draft: Draft) {
        let kind = if self.is_in_kernel() { section::KERNEL_STACK } else { section::USER_STACK };
        if !has(feature::STACK)
            && let Some(room) = draft.begin_section(kind, 0)
        {
            // SAFETY: the section has room for a word.
            unsafe { room.cast::<u64>().write(self.ip) };
            draft.advance(size_of::<u64>());
            draft.finish_section(state::WHOLE);
        }
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
extern "C" fn tl_sample(context: Context) -> u32 {
    if let Some(counters) = writer::counters(this_cpu(), setting!(event.number)) {
        atomic_add(member!(counters, runs), 1);
    }
    let (interrupt, hit) = (Interrupt::of(context), Hit::of_current_task());
    let perf_event = interrupt.perf_event();
    if let Some(hit) = hit {
        // It follows the registers.
        let period =
            if is_x86() { context_u64::<168>(context) } else { context_u64::<272>(context) };
        let sample = Sample { interrupt, period };
        writer::write(context, hit, setting!(event.number), setting!(event.filter), &sample);
    }
    // The kernel marks an event as throttled just before its last sample of this tick. That blinds
    // it whether or not the sample is in scope.
    if peek::<u64>(perf_event, setting!(kernel.event_interrupts)) == u64::MAX {
        let hit = hit.unwrap_or(Hit { task: Current::get(), echo: true });
        gap::report(context, hit, GapPayload::THROTTLED);
    }
    0
}

struct Sample {
    interrupt: Interrupt,
    period: u64,
}

impl Source for Sample {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        // SAFETY: the payload has room for a word.
        unsafe { draft.payload().cast::<u64>().write(self.period) };
        draft.set_payload_len(size_of::<u64>());
        self.interrupt.note_mode(draft);
    }

    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        self.interrupt.add_frame(draft);
    }
}
