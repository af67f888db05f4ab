//! Execs that remove a task's perf events, as the kernel does for a setuid program.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use tripline_common::settings::feature;
use tripline_common::shared::EventCounters;

use crate::capture::shared::SharedMaps;
use crate::capture::{Capture, Error};

impl Capture {
    /// Hooks execs for an event that is open on tasks. Maintenance then marks a gap at each such
    /// exec, and moves the event to its sampler's fallback if it has one.
    pub(crate) fn notice_dropped_events(&mut self, number: u16) -> Result<(), Error> {
        let mut settings = self.settings.clone();
        (settings.event.number, settings.features) = (number, feature::AT_EXEC);
        self.hook("tl_exec_drops", "sched_process_exec", &settings)
    }
}

/// When the first of those execs happened since the last call.
pub fn take(shared: &SharedMaps, event: u16) -> Option<u64> {
    let word = |cpu| shared.counter(cpu, event, offset_of!(EventCounters, dropped_at));
    let words = (0..shared.possible_cpus).map(word).filter(|time| time.load(SeqCst) != 0);
    words.map(|time| time.swap(0, SeqCst)).min()
}
