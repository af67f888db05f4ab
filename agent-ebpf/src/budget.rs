//! Aggregates a hit that has passed its filter, and then decides whether it is recorded.

use tripline_common::budget::MAX_STEPS;
use tripline_common::shared::loss;

use crate::aggregate::take_step;
use crate::asm::atomic_add;
use crate::draft::Draft;
use crate::maps::{ALLOWANCES, CPUS};
use crate::memory::{get, set};
use crate::writer::{announce, count_loss, now, this_cpu};

/// Whether the count of an event's hits is all that anyone wants.
#[inline(always)]
pub fn needs_no_record(filter: u16) -> bool {
    setting!(budget.unrecorded) != 0 && setting!(budget.steps) == 0 && filter == 0
}

/// Wakes the agent now and then, so that it sees a watch turn hot even if no hit is recorded.
#[inline(always)]
pub fn report_traps(runs: u64) {
    if setting!(budget.interval) != 0
        && runs.is_multiple_of(64)
        && let Some(cpu) = CPUS.get_ptr_mut(this_cpu())
    {
        announce(cpu);
    }
}

/// The hit's time, if it is to be recorded.
#[inline(always)]
pub fn admit(draft: Draft, cpu: u32, event: u16) -> Option<u64> {
    let unrecorded = setting!(budget.unrecorded) != 0;
    let ts = if unrecorded && setting!(budget.timed) == 0 { 0 } else { now() };
    for step in 0..setting!(budget.steps) {
        if take_step(draft.index, u32::from(event) * MAX_STEPS + step, ts) == 0 {
            break;
        }
    }
    if unrecorded {
        return None;
    }
    if setting!(budget.interval) != 0 && !is_within_rate(event, ts) {
        count_loss(cpu, event.into(), loss::RATE_LIMIT as u32, ts);
        return None;
    }
    Some(ts)
}

/// All CPUs share one word: the time up to which the event has used its allowance. An event that
/// is over its limit only reads it. CPUs that race may each let one more hit through.
#[inline(always)]
fn is_within_rate(event: u16, ts: u64) -> bool {
    // Meta records have no limit.
    let Some(used_until) = ALLOWANCES.get_ptr_mut(event.into()) else { return true };
    let (used, interval) = (get(used_until), setting!(budget.interval));
    if used < ts {
        set(used_until, ts + interval);
    } else if used + interval <= ts + setting!(budget.burst) {
        atomic_add(used_until, interval as i64);
    } else {
        return false;
    }
    true
}
