//! Notices a watchpoint that traps so often that it slows its target.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::Request;
use crate::spec::event::Access;

const SECOND: u64 = 1_000_000_000;
/// Below this rate, or this many traps, it is not worth finding out what one costs.
const LEAST_RATE: u64 = 500;
const LEAST_TRAPS: u64 = 250;
/// A watchpoint is hot once its traps take this much of one CPU's time.
const HOT_PERCENT: u64 = 10;
/// Fewer nanoseconds than this in all are not worth a warning, however short the run.
const LEAST_TIME: u64 = 50_000_000;
/// A trap's nanoseconds in a typical virtual machine, for when no slot is free to measure them.
const ASSUMED_COST: u64 = 10_000;

pub struct TrapRate {
    name: String,
    /// The time and the count at the last look, until it has warned.
    last: Option<(u64, u64)>,
    cost: Option<u64>,
}

impl TrapRate {
    pub fn new(name: &str, now: u64) -> Self {
        Self { name: name.into(), last: Some((now, 0)), cost: None }
    }

    pub fn has_warned(&self) -> bool {
        self.last.is_none()
    }

    /// Takes the traps so far, and warns once. `remedy` is what only this command can do about it.
    pub fn observe(&mut self, traps: u64, now: u64, remedy: &str) {
        let Some((then, before)) =
            self.last.as_mut().map(|last| std::mem::replace(last, (now, traps)))
        else {
            return;
        };
        let more = traps.saturating_sub(before);
        let rate = more.saturating_mul(SECOND) / now.saturating_sub(then).max(1);
        if more < LEAST_TRAPS || rate < LEAST_RATE {
            return;
        }
        let cost = *self.cost.get_or_insert_with(|| measure_cost().unwrap_or(ASSUMED_COST));
        let percent = rate.saturating_mul(cost) / (SECOND / 100);
        if percent >= HOT_PERCENT && more.saturating_mul(cost) >= LEAST_TIME {
            self.last = None;
            log::warn!(
                "{} traps {rate} times a second, which costs its target about {percent}% of a CPU. \
                 Watch fewer bytes, or writes alone (:w), or {remedy}",
                self.name
            );
        }
    }
}

/// Measures the nanoseconds that a trap takes the calling thread: about one thousand on hardware, and
/// tens of thousands under a hypervisor.
fn measure_cost() -> Option<u64> {
    const TRAPS: u64 = 32;
    let word = std::hint::black_box(Box::new(AtomicU64::new(0)));
    let request = Request::breakpoint("a trial watch", word.as_ptr() as u64, 8, Access::Write);
    let event = super::open(&request.with(|attr| attr.set_exclude_kernel(1))).ok()?;
    event.enable().ok()?;
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).ok();
    let before = used()?;
    (0..TRAPS).for_each(|value| std::hint::black_box(&word).store(value, Relaxed));
    (used()? - before).as_nanos().checked_div(event.read::<1>().ok()?[0].into())?.try_into().ok()
}
