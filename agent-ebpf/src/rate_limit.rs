//! The rate limit, `--rate-limit`: a leaky bucket for each event.

use crate::cpu::{announce, this_cpu};
use crate::map_ptr::{MapLookup, atomic_add, get, set};
use crate::maps::{CPUS, RATE_LIMITS};

/// All CPUs share one word: the time up to which the event has used up its rate. An event that
/// is over its limit only reads it. CPUs that race may each let one more hit through.
#[inline(always)]
pub fn admits(event: u16, ts: u64) -> bool {
    // Meta records have no limit.
    let Some(used_until) = RATE_LIMITS.at(event.into()) else { return true };
    let (used, rate) = (get(used_until), setting!(rate_limit));
    if used < ts {
        set(used_until, ts + rate.interval);
    } else if rate.allows(used, ts) {
        atomic_add(used_until, rate.interval as i64);
    } else {
        return false;
    }
    true
}

/// Wakes the agent now and then, so that it sees a watchpoint turn hot even if no hit is recorded.
#[inline(always)]
pub fn report_traps(runs: u64) {
    if setting!(rate_limit.interval) != 0
        && runs.is_multiple_of(64)
        && let Some(cpu) = CPUS.at(this_cpu())
    {
        announce(cpu);
    }
}
