//! Lifts a watchpoint for a moment, for an arm64 thread whose exclusive store it keeps from
//! succeeding.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use tripline_common::shared::EventCounters;

use crate::capture::sampler::Sampler;
use crate::capture::shared::SharedMaps;

/// How many nanoseconds it is disarmed for. The thread is running, and needs a few instructions.
const LENGTH: u64 = 500_000;

#[derive(Default)]
pub struct StepOver {
    /// When the watchpoint is to be armed again.
    pub ends: Option<u64>,
}

impl StepOver {
    /// Returns the start of a blind interval that is over. The caller arms the watchpoint again.
    pub fn tend(
        &mut self,
        sampler: &Sampler,
        shared: &SharedMaps,
        now: u64,
        is_last: bool,
    ) -> Option<u64> {
        if cfg!(target_arch = "x86_64") {
            return None;
        }
        let word =
            |cpu| shared.counter(cpu, sampler.number, offset_of!(EventCounters, stuck_since));
        let words = (0..shared.possible_cpus).map(word);
        if self.ends.is_none() && words.clone().any(|since| since.load(Relaxed) != 0) {
            sampler.disable();
            self.ends = Some(now + LENGTH);
        }
        self.ends.take_if(|ends| *ends <= now || is_last)?;
        words.map(|since| since.swap(0, Relaxed)).filter(|&since| since != 0).min()
    }
}
