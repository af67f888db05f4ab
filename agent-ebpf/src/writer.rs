//! The writer's half of the protocol in `docs/ordering.md`, and the counting of each hit.

use aya_ebpf::bindings::BPF_F_CURRENT_CPU;
use aya_ebpf::helpers::generated::bpf_perf_event_output;
use tripline_common::filter::Verdict;
use tripline_common::loss::Cause;
use tripline_common::record::{Header, flag, meta};
use tripline_common::settings::feature;
use tripline_common::shared::{
    BATCH_LEN, BUFFER_LEN, BUFFERS_PER_CPU, Count, CpuState, EventCounters,
};

use crate::aggregation::fate;
use crate::asm::opaque;
use crate::cpu::{announce, counters, now, this_cpu};
use crate::loss::count_loss;
use crate::map_ptr::{MapLookup, MapPtr, atomic_add, get, member, set};
use crate::maps::{CPUS, RINGS, raw};
use crate::record::draft::Draft;
use crate::record::{details, filter, stack};
use crate::scope::{FOREIGN, Hit, interrupt};
use crate::settings::has;
use crate::task::TaskPtr;
use crate::{BpfContext, aggregation, rate_limit};

const EBUSY: i64 = 16;
const ENOSPC: i64 = 28;

/// What a kind of event puts in its record.
pub trait HitSource {
    /// Fills in the ids and the name of the task that the hit belongs to.
    #[inline(always)]
    fn identify(&self, task: TaskPtr, header: MapPtr<Header>) {
        task.identify(header);
    }

    /// That task's address, or zero if it is gone.
    #[inline(always)]
    fn task(&self, task: TaskPtr) -> u64 {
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
    fn cacheable_stack(&self) -> Option<stack::CacheableStack> {
        None
    }
}

/// Counts a hit, and then filters it, records it or counts its loss.
#[inline(always)]
pub fn write(context: BpfContext, hit: Hit, event: u16, filter: u16, source: &impl HitSource) {
    let number = this_cpu();
    let Some(cpu) = CPUS.at(number) else { return };
    let mut writer = HitWriter { context, number, cpu, hit, event };
    if aggregation::needs_no_record(filter) {
        if get(member!(cpu, open)) != 0 {
            writer.count(false, |counters| member!(counters, matched));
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
                writer.count(false, |counters| member!(counters, matched));
                writer.lose(Cause::Nesting, now());
            }
        }
    }
    atomic_add(member!(cpu, depth), -1);
}

struct HitWriter {
    context: BpfContext,
    number: u32,
    cpu: MapPtr<CpuState>,
    hit: Hit,
    event: u16,
}

impl HitWriter {
    #[inline(always)]
    fn count(&self, has_batch: bool, which: impl Fn(MapPtr<EventCounters>) -> MapPtr<Count>) {
        let Some(count) = counters(self.number, self.event).map(which) else { return };
        match has_batch {
            true => set(member!(count, plain), get(member!(count, plain)) + 1),
            false => atomic_add(member!(count, atomic), 1),
        }
    }

    /// A hit on a CPU that is not traced passes as one outside the scope, if it may end a span.
    #[inline(always)]
    fn passes_gate(&mut self, owner: Option<u32>) -> bool {
        let is_open = |cpu: MapPtr<CpuState>| get(member!(cpu, open)) != 0;
        let is_chosen = || owner.is_none_or(|cpu| CPUS.at(cpu).is_some_and(is_open));
        if !aggregation::follows_spans() {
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
    fn record(&self, draft: Draft, filter: u16, source: &impl HitSource) {
        let (header, in_batch) = (draft.header(), draft.index == self.number);
        member!(header, event).write(self.event);
        member!(header, flags).write(self.hit.flags);
        member!(header, cpu).write(source.cpu().unwrap_or(self.number));
        source.identify(self.hit.task, header);
        if has(feature::ACTS_ON_SUBJECT) && self.hit.flags & flag::ANONYMOUS != 0 {
            interrupt::identify(header);
        }
        if aggregation::follows_spans() || details::is_wanted() {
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
            Verdict::Undecided => draft.add_flags(flag::UNDECIDED),
            Verdict::Reject if aggregation::follows_spans() => draft.add_flags(flag::REJECTED),
            Verdict::Reject => return self.count(in_batch, |counters| member!(counters, filtered)),
        }
        aggregation::defer_if_unread(draft);
        let ts = aggregation::timestamp();
        member!(draft.header(), ts).write(ts);
        let mut fate = fate::HIT;
        if aggregation::follows_spans() {
            fate = aggregation::close_spans(draft.index, self.event.into(), ts);
            if fate & fate::HIT == 0 {
                if fate & fate::SPAN_ONLY != 0 && !self.deliver(draft, ts) {
                    self.count(in_batch, |counters| member!(counters, matched));
                } else if fate & fate::FILTERED != 0 {
                    self.count(in_batch, |counters| member!(counters, filtered));
                }
                return;
            }
        }
        source.accept(draft);
        self.count(in_batch, |counters| member!(counters, matched));
        if fate & fate::SHORT != 0 {
            self.count(in_batch, |counters| member!(counters, absorbed));
        }
        if !self.admit(draft, ts, fate) {
            return;
        }
        source.elaborate(draft);
        if self.event < meta::FIRST {
            stack::add(self.context, draft, source.cacheable_stack());
        }
        details::add(draft);
        if aggregation::holds(draft, self.event) {
            return self.count(in_batch, |counters| member!(counters, absorbed));
        }
        self.deliver(draft, ts);
    }

    /// Applies the rate limit, aggregates the hit, and says whether it is to be recorded.
    #[inline(always)]
    fn admit(&self, draft: Draft, ts: u64, fate: u32) -> bool {
        let is_needed = aggregation::is_for_metrics(draft);
        let unrecorded =
            !is_needed && (setting!(aggregation.unrecorded) != 0 || fate & fate::SHORT != 0);
        let is_limited = !is_needed && setting!(sheds) != 0 && fate & fate::UNLIMITED == 0;
        let is_shed = !unrecorded && is_limited && !rate_limit::admits(self.event, ts);
        if is_shed {
            self.lose(Cause::RateLimit, ts);
        }
        let is_recorded = !unrecorded && !is_shed;
        aggregation::take_steps(draft, self.event, ts, is_recorded);
        is_recorded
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
        // Backpressure ends here: a slow sink has stopped the agent reading, and the ring is full.
        // A batch that cannot be sent stays as it was, so only the newest record is lost.
        let cause = match self.send(draft, in_batch) {
            0 => {
                set(member!(draft.buffer, len), 0);
                self.announce();
                return true;
            }
            error if error == -ENOSPC => Cause::RingFull,
            // The kernel has its own limit on nested output.
            error if error == -EBUSY => Cause::Nesting,
            _ => Cause::CpuOffline,
        };
        self.lose(cause, ts);
        false
    }

    #[inline(always)]
    fn send(&self, draft: Draft, in_batch: bool) -> i64 {
        let proof = member!(draft.buffer, proof);
        let len = opaque(draft.end()).min(BUFFER_LEN) + size_of::<u32>();
        set(proof, (in_batch && get(member!(self.cpu, depth)) == 1).into());
        let (rings, cpu) = (raw(&RINGS), BPF_F_CURRENT_CPU);
        // SAFETY: the bytes follow `proof`, and `len` stays within them.
        unsafe { bpf_perf_event_output(self.context, rings, cpu, proof.raw(), len as u64) }
    }

    #[inline(always)]
    fn announce(&self) {
        if !self.hit.echo {
            announce(self.cpu);
        }
    }

    #[inline(always)]
    fn lose(&self, cause: Cause, ts: u64) {
        count_loss(self.number, self.event.into(), cause as u32, ts);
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
