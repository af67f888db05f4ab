//! Aggregates a hit that has passed its filter, and then decides whether it is recorded.

use tripline_common::budget::{MAX_STEPS, START_IS_RECORDED};
use tripline_common::record::{flag, meta};
use tripline_common::shared::loss;

use crate::aggregate::take_step;
use crate::asm::atomic_add;
use crate::draft::Draft;
use crate::maps::{ALLOWANCES, CPUS};
use crate::memory::{get, set};
use crate::open_spans::{close_span, closed, held, hold_start};
use crate::writer::{announce, count_loss, now, this_cpu};

/// Whether the count of an event's hits is all that anyone wants.
#[inline(always)]
pub fn needs_no_record(filter: u16) -> bool {
    setting!(budget.unrecorded) != 0 && setting!(budget.steps) == 0 && filter == 0
}

/// Leaves a hit for the agent to aggregate, if the call's exit may yet supply one of its strings.
#[inline(always)]
pub fn defer_if_unread(draft: Draft) {
    if setting!(budget.defers) != 0 && draft.header().flags & flag::REREAD_DUE != 0 {
        draft.header().flags |= flag::DEFERRED;
    }
}

/// Whether the agent needs this record for the metrics, so that nothing may shed it.
#[inline(always)]
fn is_for_metrics(draft: Draft) -> bool {
    let header = draft.header();
    setting!(budget.defers) != 0
        && (header.flags & (flag::DEFERRED | flag::ENDS_DEFERRED) != 0
            || header.event == meta::REREAD)
}

/// Wakes the agent now and then, so that it sees a watch turn hot even if no hit is recorded.
#[inline(always)]
pub fn report_traps(runs: u64) {
    if setting!(budget.rate.interval) != 0
        && runs.is_multiple_of(64)
        && let Some(cpu) = CPUS.get_ptr_mut(this_cpu())
    {
        announce(cpu);
    }
}

/// Whether hits that are filtered or outside the scope may still close spans.
#[inline(always)]
pub fn follows_spans() -> bool {
    setting!(budget.spans) != 0
}

/// The hit's time, unless nothing needs it.
#[inline(always)]
pub fn timestamp() -> u64 {
    let is_silent = setting!(budget.unrecorded) != 0 && setting!(budget.defers) == 0;
    if is_silent && !follows_spans() { 0 } else { now() }
}

/// What becomes of a hit where spans are followed. With no bit, it is forgotten.
pub mod fate {
    pub const HIT: u32 = 1;
    pub const FILTERED: u32 = 1 << 1;
    /// Its record is sent all the same, since the stream has a start that it closes.
    pub const SPAN_ONLY: u32 = 1 << 2;
    /// Beside `HIT`, as in [`closed`](crate::open_spans::closed).
    pub const SHORT: u32 = super::closed::SHORT;
    pub const UNLIMITED: u32 = super::closed::UNLIMITED;
}

/// Returns bits from [`fate`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn close_spans(draft: u32, event: u32, ts: u64) -> u32 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let mut all = 0;
    for step in 0..setting!(budget.steps) {
        match close_span(draft.index, event * MAX_STEPS + step, ts) {
            0 => break,
            closed => all |= closed,
        }
    }
    let (header, has) = (draft.header(), |bit: u32| all & bit != 0);
    let is_outside = header.flags & flag::OUTSIDE == flag::OUTSIDE;
    let is_wanted = if has(closed::ONLY_ENDS) { has(closed::END) } else { !is_outside };
    if is_wanted && header.flags & flag::REJECTED == 0 {
        return fate::HIT | all & (fate::SHORT | fate::UNLIMITED);
    }
    // Nothing will read its strings again.
    (header.event, header.flags) =
        (event as u16 + meta::SPAN_ONLY, header.flags & !(flag::REREAD_DUE | flag::DEFERRED));
    (if is_wanted || !is_outside { fate::FILTERED } else { 0 })
        | if has(closed::RECORDED) && setting!(budget.unrecorded) == 0 || is_for_metrics(draft) {
            fate::SPAN_ONLY
        } else {
            0
        }
}

/// Says whether the kernel keeps this finished record until its span proves long enough.
#[inline(always)]
pub fn holds(draft: Draft, event: u16) -> bool {
    setting!(budget.held_len) != 0 && hold(draft.index, event.into()) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hold(draft: u32, event: u32) -> u32 {
    for step in 0..setting!(budget.steps) {
        match hold_start(draft, event * MAX_STEPS + step) {
            held::STEP => {}
            outcome => return outcome & held::KEPT,
        }
    }
    0
}

/// Says whether the hit is to be recorded. `fate` has bits from [`fate`].
#[inline(always)]
pub fn admit(draft: Draft, cpu: u32, event: u16, ts: u64, fate: u32) -> bool {
    let is_needed = is_for_metrics(draft);
    let unrecorded = !is_needed && (setting!(budget.unrecorded) != 0 || fate & fate::SHORT != 0);
    let is_limited = !is_needed && setting!(budget.sheds) != 0 && fate & fate::UNLIMITED == 0;
    let is_shed = !unrecorded && is_limited && !is_within_rate(event, ts);
    if is_shed {
        count_loss(cpu, event.into(), loss::RATE_LIMIT as u32, ts);
    }
    let is_recorded = !unrecorded && !is_shed;
    let start = if is_recorded { ts | START_IS_RECORDED } else { ts };
    for step in 0..setting!(budget.steps) {
        if take_step(draft.index, u32::from(event) * MAX_STEPS + step, start) == 0 {
            break;
        }
    }
    is_recorded
}

/// All CPUs share one word: the time up to which the event has used its allowance. An event that
/// is over its limit only reads it. CPUs that race may each let one more hit through.
#[inline(always)]
fn is_within_rate(event: u16, ts: u64) -> bool {
    // Meta records have no limit.
    let Some(used_until) = ALLOWANCES.get_ptr_mut(event.into()) else { return true };
    let (used, rate) = (get(used_until), setting!(budget.rate));
    if used < ts {
        set(used_until, ts + rate.interval);
    } else if rate.allows(used, ts) {
        atomic_add(used_until, rate.interval as i64);
    } else {
        return false;
    }
    true
}
