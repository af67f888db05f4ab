//! Reads the kernel's counters of loss, and turns what is new in them into gaps for the stream.
//! [`tripline_stream::loss::LossAccount`] adds everything up.

pub mod skips;

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::HashMap;
use tripline_common::shared::{Count, EventCounters};
use tripline_stream::loss::{Cause, EventCounts, Gap};

pub use self::skips::SkipSource;
use crate::capture::shared::SharedMaps;

/// Asking after one program's skips takes about a microsecond; this keeps that to a small share.
const POLL_INTERVAL_PER_SOURCE: u64 = 25_000;

/// The sum over all CPUs of the [`Count`] at this offset in [`EventCounters`].
fn total_count(shared: &SharedMaps, event: u16, offset: usize) -> u64 {
    let words = [offset_of!(Count, plain), offset_of!(Count, atomic)];
    words.into_iter().map(|word| shared.total(event, offset + word)).sum()
}

/// The hits that have passed the event's filter.
pub fn matched(shared: &SharedMaps, event: u16) -> u64 {
    total_count(shared, event, offset_of!(EventCounters, matched))
}

pub fn lost_offset(cause: Cause) -> usize {
    offset_of!(EventCounters, lost) + cause as usize * size_of::<u64>()
}

/// An event's `hits`, `filtered` and `lost`, as far as the programs know them.
pub fn counted_by_programs(shared: &SharedMaps, event: u16) -> EventCounts {
    let lost =
        Cause::COUNTED_BY_PROGRAMS.map(|cause| (cause, shared.total(event, lost_offset(cause))));
    let filtered = total_count(shared, event, offset_of!(EventCounters, filtered));
    EventCounts {
        filtered: filtered + total_count(shared, event, offset_of!(EventCounters, absorbed)),
        hits: filtered + matched(shared, event),
        lost: lost.into_iter().filter(|&(_, count)| count > 0).collect(),
        ..EventCounts::default()
    }
}

/// Finds new losses while a capture runs.
pub struct LossMonitor {
    shared: Arc<SharedMaps>,
    pub events: u16,
    /// Each CPU's count of losses when its counters were last read.
    losses_seen: Vec<u64>,
    reported: HashMap<(u32, u16, Cause), u64>,
    skip_sources: Vec<SkipSource>,
    /// Every skip before this time has been reported.
    pub skips_polled: u64,
}

impl LossMonitor {
    pub fn new(
        shared: Arc<SharedMaps>,
        events: u16,
        mut sources: Vec<SkipSource>,
        now: u64,
    ) -> Self {
        // Skips from before the start are nobody's loss.
        for source in &mut sources {
            source.start(&shared);
        }
        Self {
            losses_seen: vec![0; shared.possible_cpus as usize],
            shared,
            events,
            reported: HashMap::default(),
            skip_sources: sources,
            skips_polled: now,
        }
    }

    /// Reports what a CPU has lost since the last call, none of it earlier than `since`.
    pub fn find_losses(&mut self, cpu: u32, since: u64, report: &mut impl FnMut(Gap)) {
        let losses = self.shared.cpu(cpu).losses.load(SeqCst);
        if std::mem::replace(&mut self.losses_seen[cpu as usize], losses) == losses {
            return;
        }
        for event in 0..self.events {
            let counter = |offset| self.shared.counter(cpu, event, offset);
            let mut interval = None;
            for cause in Cause::COUNTED_BY_PROGRAMS {
                let lost = counter(lost_offset(cause)).load(SeqCst);
                if lost == 0 {
                    continue;
                }
                let count = lost - self.reported.insert((cpu, event, cause), lost).unwrap_or(0);
                if count > 0 {
                    let (from, ts) = *interval.get_or_insert_with(|| {
                        let from = counter(offset_of!(EventCounters, first_loss)).swap(0, SeqCst);
                        let last = counter(offset_of!(EventCounters, last_loss)).load(SeqCst);
                        (from.max(since), last.max(from).max(since))
                    });
                    report(Gap { from, ts, cpu: Some(cpu), event, count: Some(count), cause });
                }
            }
        }
    }

    /// Reports the skips up to `now`, unless it has just done so and `force` is not set.
    pub fn find_skips(&mut self, now: u64, force: bool, report: &mut impl FnMut(Gap)) {
        let interval = self.skip_sources.len() as u64 * POLL_INTERVAL_PER_SOURCE;
        if now <= self.skips_polled + if force { 0 } else { interval } {
            return;
        }
        let from = std::mem::replace(&mut self.skips_polled, now);
        for source in &mut self.skip_sources {
            let mut count = source.poll(&self.shared);
            let has_skips = count != Some(0);
            for &event in source.events.iter().filter(|_| has_skips) {
                // Any of the program's events may be the one, and the first carries the count.
                let (count, cause) = (count.take(), Cause::Skipped);
                report(Gap { from, ts: now, cpu: None, event, count, cause });
            }
        }
    }

    /// By event: the runs of its programs that the kernel has skipped, if it counts those.
    pub fn skipped(&self) -> Vec<Option<u64>> {
        let mut counts = vec![None; self.events.into()];
        for source in &self.skip_sources {
            for &event in &source.events {
                let skipped = &mut counts[usize::from(event)];
                *skipped = source.total().map(|total| total + skipped.unwrap_or(0));
            }
        }
        counts
    }
}
