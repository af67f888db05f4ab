//! Turns the kernel's counters into gaps for the stream, and into the books.

pub mod skips;

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::HashMap;
use tripline_common::shared::{Counters, loss};
use tripline_stream::loss::{Cause, EventCounts, Gap};

pub use self::skips::SkipSource;
use super::loader::shared::Shared;

const CAUSES: [(usize, Cause); loss::KINDS] = [
    (loss::RING_FULL, Cause::RingFull),
    (loss::NESTING, Cause::Nesting),
    (loss::NO_RING, Cause::CpuOffline),
    (loss::RATE_LIMIT, Cause::RateLimit),
    (loss::UNOBSERVABLE, Cause::Unobservable),
];

/// Asking after one program's skips takes about a microsecond; this keeps that to a small share.
const POLL_INTERVAL_PER_SOURCE: u64 = 25_000;

pub fn matched(shared: &Shared, event: u16) -> u64 {
    let words = [offset_of!(Counters, matched.plain), offset_of!(Counters, matched.atomic)];
    words.into_iter().map(|offset| total(shared, event, offset)).sum()
}

pub fn total(shared: &Shared, event: u16, offset: usize) -> u64 {
    (0..shared.possible_cpus).map(|cpu| shared.counter(cpu, event, offset).load(SeqCst)).sum()
}

fn lost_offset(kind: usize) -> usize {
    offset_of!(Counters, lost) + kind * size_of::<u64>()
}

/// What the programs themselves have counted of one event.
pub fn counts(shared: &Shared, event: u16) -> EventCounts {
    let total = |offset| total(shared, event, offset);
    let lost = CAUSES.map(|(kind, cause)| (cause, total(lost_offset(kind))));
    let filtered =
        total(offset_of!(Counters, filtered.plain)) + total(offset_of!(Counters, filtered.atomic));
    let absorbed =
        total(offset_of!(Counters, absorbed.plain)) + total(offset_of!(Counters, absorbed.atomic));
    EventCounts {
        filtered: filtered + absorbed,
        hits: filtered + matched(shared, event),
        lost: lost.into_iter().filter(|&(_, count)| count > 0).collect(),
        ..EventCounts::default()
    }
}

pub struct LossAccount {
    shared: Arc<Shared>,
    events: u16,
    /// Each CPU's count of losses when its counters were last read.
    losses_seen: Vec<u64>,
    reported: HashMap<(u32, u16, Cause), u64>,
    skip_sources: Vec<SkipSource>,
    /// Every skip before this time has been reported.
    pub skips_polled: u64,
}

impl LossAccount {
    pub fn new(shared: Arc<Shared>, events: u16, mut sources: Vec<SkipSource>, now: u64) -> Self {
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
            for (kind, cause) in CAUSES {
                let lost = counter(lost_offset(kind)).load(SeqCst);
                if lost == 0 {
                    continue;
                }
                let count = lost - self.reported.insert((cpu, event, cause), lost).unwrap_or(0);
                if count > 0 {
                    let (from, ts) = *interval.get_or_insert_with(|| {
                        let from = counter(offset_of!(Counters, first_loss)).swap(0, SeqCst);
                        let last = counter(offset_of!(Counters, last_loss)).load(SeqCst);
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

    /// The kernel's side of the books: all but `emitted`.
    pub fn counts(&self) -> Vec<EventCounts> {
        let mut counts: Vec<_> =
            (0..self.events).map(|event| counts(&self.shared, event)).collect();
        for source in &self.skip_sources {
            for &event in &source.events {
                let skipped = &mut counts[usize::from(event)].skipped;
                *skipped = source.total().map(|total| total + skipped.unwrap_or(0));
            }
        }
        counts
    }
}
