//! Looks after watches and sampled events while a capture runs, on the collector's thread.

use std::mem::offset_of;

use tripline_common::shared::Counters;

use super::cooling::Cooling;
use super::heap::HeapWatch;
use super::ledger;
use super::passage::Passage;
use super::samplers::Sampler;
use super::shared::Shared;
use crate::model::books::{Books, Cause, Gap};

/// Reading an event's count interrupts the thread that it is on.
const POLL_INTERVAL: u64 = 500_000_000;

pub struct Kept {
    pub sampler: Sampler,
    /// Whether each unit of the kernel's count should have run the program.
    counts_runs: bool,
    heap: Option<HeapWatch>,
    cooling: Option<Cooling>,
    passage: Passage,
    /// How far the runs were behind the count at the last look.
    suspected: u64,
    withheld: u64,
}

impl Kept {
    pub fn new(sampler: Sampler, counts_runs: bool, heap: Option<HeapWatch>) -> Self {
        Self {
            sampler,
            counts_runs,
            heap,
            cooling: None,
            passage: Passage::default(),
            suspected: 0,
            withheld: 0,
        }
    }

    pub fn cooled_by(self, cooling: Option<Cooling>) -> Self {
        Self { cooling, ..self }
    }

    fn rests_until(&self) -> Option<u64> {
        self.passage.ends.or(self.cooling.as_ref().and_then(Cooling::rests_until))
    }

    /// A hit is counted just before its program runs, so until the events are closed only a
    /// shortfall that is seen twice is real.
    fn newly_withheld(&mut self, shared: &Shared, is_closed: bool) -> u64 {
        if !self.counts_runs {
            return 0;
        }
        let count = self.sampler.count();
        let runs = ledger::total(shared, self.sampler.number, offset_of!(Counters, runs));
        let behind = count.saturating_sub(runs);
        let before = std::mem::replace(&mut self.suspected, behind);
        let more =
            if is_closed { behind } else { behind.min(before) }.saturating_sub(self.withheld);
        self.withheld += more;
        more
    }
}

pub struct Keeper {
    pub kept: Vec<Kept>,
    /// The last two times that it looked at the events, the earlier first.
    polled: [u64; 2],
}

impl Keeper {
    pub fn new(now: u64) -> Self {
        Self { kept: Vec::new(), polled: [now; 2] }
    }

    /// When a watch is next to be armed again.
    pub fn next_due(&self) -> Option<u64> {
        self.kept.iter().filter_map(Kept::rests_until).min()
    }

    pub fn tend(
        &mut self,
        shared: &Shared,
        now: impl Fn() -> u64,
        cpu_arrived: bool,
        is_last: bool,
    ) -> Vec<Gap> {
        let mut gaps = vec![];
        if self.kept.is_empty() {
            return gaps;
        }
        let started = now();
        let is_due = is_last || started >= self.polled[1] + POLL_INTERVAL;
        for kept in &mut self.kept {
            let event = kept.sampler.number;
            let mut report = |from, cpu, count, cause| {
                gaps.push(Gap { from, ts: now(), cpu, event, count, cause });
            };
            if let Some(from) =
                kept.heap.as_mut().and_then(|it| it.tend(&mut kept.sampler, is_last))
            {
                report(from, None, None, Cause::Disarmed);
            }
            if let Some(cooling) = &mut kept.cooling {
                let runs = ledger::total(shared, event, offset_of!(Counters, runs));
                if let Some(from) = cooling.tend(&kept.sampler, runs, now(), is_last) {
                    report(from, None, None, Cause::Disarmed);
                }
            }
            if let Some(from) = kept.passage.tend(&kept.sampler, shared, now(), is_last) {
                if kept.rests_until().is_none()
                    && let Err(error) = kept.sampler.enable()
                {
                    log::warn!("cannot arm a watch again: {error}");
                }
                report(from, None, None, Cause::Disarmed);
            }
            if !(is_due || cpu_arrived) || kept.rests_until().is_some() {
                continue;
            }
            for cpu in kept.sampler.revive() {
                report(self.polled[1], Some(cpu), None, Cause::CpuOffline);
            }
            if is_last {
                kept.sampler.close();
            }
            if is_due && let count @ 1.. = kept.newly_withheld(shared, is_last) {
                report(self.polled[0], None, Some(count), Cause::Withheld);
            }
        }
        if is_due {
            self.polled = [self.polled[1], started];
        }
        gaps
    }

    /// Adds the hits that no program saw.
    pub fn settle(&self, books: &mut [Books]) {
        for kept in self.kept.iter().filter(|it| it.counts_runs) {
            let books = &mut books[usize::from(kept.sampler.number)];
            books.skipped = Some(0);
            if kept.withheld > 0 {
                books.hits += kept.withheld;
                books.lost.insert(Cause::Withheld, kept.withheld);
            }
        }
    }
}
