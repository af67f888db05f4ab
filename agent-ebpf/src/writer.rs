//! The writer's half of the protocol in `docs/ordering.md`, and the books of each hit.

use aya_ebpf::bindings::{BPF_F_CURRENT_CPU, BPF_RB_FORCE_WAKEUP};
use aya_ebpf::helpers::generated::{
    bpf_get_smp_processor_id, bpf_ktime_get_ns, bpf_perf_event_output,
};
use aya_log_ebpf::debug;
use tripline_common::filter::Verdict;
use tripline_common::record::{Header, flag, meta};
use tripline_common::settings::feature;
use tripline_common::shared::{BATCH_LEN, BUFFER_LEN, BUFFERS_PER_CPU, Count, Counters, Cpu, loss};

use crate::asm::{atomic_add, opaque};
use crate::budget::fate;
use crate::draft::Draft;
use crate::maps::{COUNTERS, CPUS, DOORBELL, RINGS, raw};
use crate::memory::{get, member, set};
use crate::scope::{FOREIGN, Hit};
use crate::settings::has;
use crate::task::Current;
use crate::{Context, budget, context, filter, interrupt, stack};

const EBUSY: i64 = 16;
const ENOSPC: i64 = 28;

#[inline(always)]
pub fn this_cpu() -> u32 {
    // SAFETY: it has no preconditions, and programs do not migrate.
    unsafe { bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// Meta records have none.
#[inline(always)]
pub fn counters(cpu: u32, event: u16) -> Option<*mut Counters> {
    let events = setting!(session.events);
    (u32::from(event) < events).then(|| COUNTERS.get_ptr_mut(cpu * events + u32::from(event)))?
}

/// What a kind of event puts in its record.
pub trait Source {
    /// Fills in the ids and the name of the task that the hit belongs to.
    #[inline(always)]
    fn identify(&self, task: Current, header: &mut Header) {
        task.identify(header);
    }

    /// That task's address, or zero if it is gone.
    #[inline(always)]
    fn task(&self, task: Current) -> u64 {
        task.0
    }

    /// The CPU that the hit belongs to, if it may not be this one.
    #[inline(always)]
    fn cpu(&self) -> Option<u32> {
        None
    }

    /// Writes the payload, and then any `TEXT` sections: all that a filter can test.
    fn describe(&self, draft: Draft);

    /// Whether a hit that has been described is filtered, whatever its filter says.
    #[inline(always)]
    fn is_unwanted(&self, _: Draft) -> bool {
        false
    }

    /// Acts on a hit that has passed its filter, even if it is then over its rate limit.
    #[inline(always)]
    fn accept(&self, _: Draft) {}

    /// Adds sections to a record that has passed its filter.
    #[inline(always)]
    fn elaborate(&self, _: Draft) {}

    #[inline(always)]
    fn doorway(&self) -> Option<stack::Doorway> {
        None
    }
}

/// Counts a hit, and then filters it, records it or counts its loss.
#[inline(always)]
pub fn write(context: Context, hit: Hit, event: u16, filter: u16, source: &impl Source) {
    let number = this_cpu();
    let Some(cpu) = CPUS.get_ptr_mut(number) else { return };
    let mut writer = Writer { context, number, cpu, hit, event };
    if budget::needs_no_record(filter) {
        if get(member!(cpu, open)) != 0 {
            writer.count(false, |it| member!(it, matched));
        }
        return;
    }
    atomic_add(member!(cpu, depth), 1);
    if writer.passes_gate(source.cpu()) {
        match writer.claim_buffer() {
            Some(draft) => {
                writer.record(draft, filter, source);
                if draft.index != number {
                    atomic_add(member!(draft.buffer, claims), -1);
                }
            }
            None => {
                writer.count(false, |it| member!(it, matched));
                writer.lose(loss::NESTING, now());
            }
        }
    }
    atomic_add(member!(cpu, depth), -1);
}

/// Counts a hit that no record can describe.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn count_unobservable(event: u32) -> u32 {
    let number = this_cpu();
    let Some((cpu, counters)) = CPUS.get_ptr_mut(number).zip(counters(number, event as u16)) else {
        return 0;
    };
    atomic_add(member!(cpu, depth), 1);
    if get(member!(cpu, open)) != 0 {
        atomic_add(member!(counters, matched.atomic), 1);
        count_loss(number, event, loss::UNOBSERVABLE as u32, now());
    }
    atomic_add(member!(cpu, depth), -1);
    0
}

struct Writer {
    context: Context,
    number: u32,
    cpu: *mut Cpu,
    hit: Hit,
    event: u16,
}

impl Writer {
    #[inline(always)]
    fn count(&self, has_batch: bool, which: impl Fn(*mut Counters) -> *mut Count) {
        let Some(count) = counters(self.number, self.event).map(which) else { return };
        match has_batch {
            true => set(member!(count, plain), get(member!(count, plain)) + 1),
            false => atomic_add(member!(count, atomic), 1),
        }
    }

    /// A hit on a CPU that is not traced passes as one outside the scope, if it may end a span.
    #[inline(always)]
    fn passes_gate(&mut self, owner: Option<u32>) -> bool {
        let is_open = |cpu: *mut Cpu| get(member!(cpu, open)) != 0;
        let is_chosen = || owner.is_none_or(|cpu| CPUS.get_ptr_mut(cpu).is_some_and(is_open));
        if !budget::follows_spans() {
            return is_open(self.cpu) && is_chosen();
        }
        let is_here = is_open(self.cpu);
        if self.event < meta::FIRST && !if owner.is_some() { is_chosen() } else { is_here } {
            self.hit.flags |= FOREIGN;
        }
        is_here || get(member!(self.cpu, open_for_ends)) != 0
    }

    /// The batch for the only writer on its CPU, and a spare buffer for any other.
    #[inline(always)]
    fn claim_buffer(&self) -> Option<Draft> {
        let others = get(member!(self.cpu, depth)) as usize - 1;
        // Adding the zero makes the batch's address depend on the depth. That keeps arm64 from
        // reading the batch before the agent has let go of it.
        let zero = opaque(others) as u32;
        Draft::at(if others == 0 { self.number + zero } else { claim_spare(self.number) })
    }

    #[inline(always)]
    fn record(&self, draft: Draft, filter: u16, source: &impl Source) {
        let (header, in_batch) = (draft.header(), draft.index == self.number);
        (header.event, header.flags) = (self.event, self.hit.flags);
        header.cpu = source.cpu().unwrap_or(self.number);
        source.identify(self.hit.task, header);
        if has(feature::ACTS_ON_SUBJECT) && self.hit.flags & flag::ANONYMOUS != 0 {
            interrupt::identify(header);
        }
        if budget::follows_spans() || context::is_wanted() {
            set(member!(draft.buffer, task), source.task(self.hit.task));
        }
        source.describe(draft);
        let verdict = match filter {
            _ if source.is_unwanted(draft) => Verdict::Reject,
            1.. if has(feature::FILTER) => filter::verdict(draft, filter),
            _ => Verdict::Accept,
        };
        match verdict {
            Verdict::Accept => {}
            Verdict::Undecided => draft.header().flags |= flag::UNDECIDED,
            Verdict::Reject if budget::follows_spans() => draft.header().flags |= flag::REJECTED,
            Verdict::Reject => return self.count(in_batch, |it| member!(it, filtered)),
        }
        budget::defer_if_unread(draft);
        let ts = budget::timestamp();
        draft.header().ts = ts;
        let mut fate = fate::HIT;
        if budget::follows_spans() {
            fate = budget::close_spans(draft.index, self.event.into(), ts);
            if fate & fate::HIT == 0 {
                if fate & fate::SPAN_ONLY != 0 && !self.deliver(draft, ts) {
                    self.count(in_batch, |it| member!(it, matched));
                } else if fate & fate::FILTERED != 0 {
                    self.count(in_batch, |it| member!(it, filtered));
                }
                return;
            }
        }
        source.accept(draft);
        self.count(in_batch, |it| member!(it, matched));
        if fate & fate::SHORT != 0 {
            self.count(in_batch, |it| member!(it, absorbed));
        }
        if !budget::admit(draft, self.number, self.event, ts, fate) {
            return;
        }
        source.elaborate(draft);
        if self.event < meta::FIRST {
            stack::add(self.context, draft, source.doorway());
        }
        context::add(draft);
        if budget::holds(draft, self.event) {
            return self.count(in_batch, |it| member!(it, absorbed));
        }
        self.deliver(draft, ts);
    }

    /// Keeps or sends a finished record, or else counts it as lost and returns false.
    #[inline(always)]
    fn deliver(&self, draft: Draft, ts: u64) -> bool {
        let in_batch = draft.index == self.number;
        if in_batch && draft.end() < BATCH_LEN {
            set(member!(draft.buffer, len), draft.end() as u64);
            self.announce();
            return true;
        }
        // A batch that cannot be sent stays as it was, so only the newest record is lost.
        let cause = match self.send(draft, in_batch) {
            0 => {
                set(member!(draft.buffer, len), 0);
                self.announce();
                return true;
            }
            error if error == -ENOSPC => loss::RING_FULL,
            // The kernel has its own limit on nested output.
            error if error == -EBUSY => loss::NESTING,
            _ => loss::NO_RING,
        };
        self.lose(cause, ts);
        false
    }

    #[inline(always)]
    fn send(&self, draft: Draft, in_batch: bool) -> i64 {
        let proof = member!(draft.buffer, proof);
        let len = opaque(draft.end()).min(BUFFER_LEN) + size_of::<u32>();
        // SAFETY: the bytes follow `proof`, and `len` stays within them.
        unsafe {
            proof.write_volatile((in_batch && get(member!(self.cpu, depth)) == 1).into());
            let (rings, cpu) = (raw(&RINGS), BPF_F_CURRENT_CPU);
            bpf_perf_event_output(self.context, rings, cpu, proof.cast(), len as u64)
        }
    }

    #[inline(always)]
    fn announce(&self) {
        if !self.hit.echo {
            announce(self.cpu);
        }
    }

    #[inline(always)]
    fn lose(&self, cause: usize, ts: u64) {
        count_loss(self.number, self.event.into(), cause as u32, ts);
    }
}

/// Tells the agent that there is something to collect.
#[inline(always)]
pub fn announce(cpu: *mut Cpu) {
    set(member!(cpu, news), 1);
    if get(member!(cpu, armed)) != 0 {
        set(member!(cpu, armed), 0);
        // It fails only if the doorbell is ringing already, or its lock is taken in an NMI. The
        // next writer then tries again.
        if DOORBELL.output::<u64>(0, BPF_RB_FORCE_WAKEUP.into()).is_err() {
            set(member!(cpu, armed), 1);
        }
    }
}

/// The index of a buffer that no other writer has, or one past them all.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn claim_spare(cpu: u32) -> u32 {
    for spare in 1..BUFFERS_PER_CPU {
        let Some(draft) = Draft::at(spare * setting!(session.possible_cpus) + cpu) else { break };
        let claims = member!(draft.buffer, claims);
        atomic_add(claims, 1);
        if get(claims) == 1 {
            return draft.index;
        }
        atomic_add(claims, -1);
    }
    u32::MAX
}

/// For a writer that has raised the depth.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn count_loss(number: u32, event: u32, cause: u32, ts: u64) -> u32 {
    let Some(cpu) = CPUS.get_ptr_mut(number) else { return 0 };
    let Some(counters) = counters(number, event as u16) else { return 0 };
    if get(member!(counters, first_loss)) == 0 {
        set(member!(counters, first_loss), ts);
        debug!((), "cpu {}: began to lose hits of event {}", number, event);
    }
    set(member!(counters, last_loss), ts);
    let cause = opaque(cause as usize).min(loss::KINDS - 1);
    atomic_add(member!(counters, lost).cast::<u64>().wrapping_add(cause), 1);
    atomic_add(member!(cpu, losses), 1);
    announce(cpu);
    0
}
