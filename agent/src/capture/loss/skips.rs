//! Counts the runs that the kernel withheld from a tracepoint's or a probe's program.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};

use tripline_common::shared::EventCounters;

use crate::capture::shared::SharedMaps;
use crate::sys::bpf;

#[derive(Clone, Copy, Default)]
struct SkipCounts {
    /// The kernel's own count, for all tasks.
    misses: u64,
    /// What the miss counter saw go missing in scope, and outside it.
    inside: u64,
    outside: u64,
}

/// Combines the two counts. The kernel's is complete but covers all tasks; the miss counter knows
/// the scope, but can itself be skipped, or moved to another CPU between the program's run and its
/// own.
#[derive(Default)]
struct SkipEstimate {
    last: SkipCounts,
    /// These two are sums since the start.
    misses: u64,
    inside: u64,
    /// Misses that the miss counter did not put outside the scope by the look that found them.
    unexcused: u64,
}

impl SkipEstimate {
    fn add(&mut self, now: SkipCounts) {
        let last = std::mem::replace(&mut self.last, now);
        self.misses += now.misses - last.misses;
        self.inside += now.inside - last.inside;
        self.unexcused += (now.misses - last.misses).saturating_sub(now.outside - last.outside);
    }

    fn total(&self) -> u64 {
        self.unexcused.max(self.inside.min(self.misses))
    }
}

pub struct SkipSource {
    /// Without a program, the miss counter counts for the only event.
    program: Option<OwnedFd>,
    has_miss_counter: bool,
    /// The program's events, any of which may be the one whose hit was skipped.
    pub events: Vec<u16>,
    estimate: SkipEstimate,
    is_readable: bool,
}

impl SkipSource {
    pub fn of_program(program: OwnedFd, events: Vec<u16>) -> Self {
        Self::new(Some(program), false, events)
    }

    /// Give the program only if the kernel counts its skips. `None` if nothing does.
    pub fn of_tracepoint(
        event: u16,
        program: Option<OwnedFd>,
        has_miss_counter: bool,
    ) -> Option<Self> {
        (program.is_some() || has_miss_counter)
            .then(|| Self::new(program, has_miss_counter, vec![event]))
    }

    fn new(program: Option<OwnedFd>, has_miss_counter: bool, events: Vec<u16>) -> Self {
        Self {
            program,
            has_miss_counter,
            events,
            estimate: SkipEstimate::default(),
            is_readable: true,
        }
    }

    fn read(&self, shared: &SharedMaps) -> Option<SkipCounts> {
        let info = self
            .program
            .as_ref()
            .map(|program| bpf::program_info(program.as_fd()))
            .transpose()
            .ok()?;
        let counted = |offset| match self.has_miss_counter {
            true => shared.total(self.events[0], offset),
            false => 0,
        };
        let inside = counted(offset_of!(EventCounters, skipped));
        let outside = counted(offset_of!(EventCounters, skipped_outside));
        Some(match info {
            Some(info) => SkipCounts { misses: info.recursion_misses, inside, outside },
            None => SkipCounts { misses: inside, inside, outside: 0 },
        })
    }

    /// Leaves out the skips so far.
    pub fn start(&mut self, shared: &SharedMaps) {
        self.estimate.last = self.read(shared).unwrap_or(self.estimate.last);
    }

    /// How many more there are than at the last call; `None` if the kernel would not say.
    pub fn poll(&mut self, shared: &SharedMaps) -> Option<u64> {
        let (counts, before) = (self.read(shared), self.estimate.total());
        self.is_readable = counts.is_some();
        self.estimate.add(counts?);
        Some(self.estimate.total() - before)
    }

    /// `None` unless the last call of [`Self::poll`] had an answer.
    pub fn total(&self) -> Option<u64> {
        self.is_readable.then(|| self.estimate.total())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(looks: &[[u64; 3]]) -> u64 {
        let mut estimate = SkipEstimate::default();
        for &[misses, inside, outside] in looks {
            estimate.add(SkipCounts { misses, inside, outside });
        }
        estimate.total()
    }

    #[test]
    fn only_a_miss_that_the_miss_counter_saw_outside_the_scope_is_excused() {
        assert_eq!(total(&[[5, 0, 5], [9, 1, 8]]), 1);
        assert_eq!(total(&[[5, 0, 3]]), 2, "the miss counter was skipped too");
        assert_eq!(total(&[[0, 1, 1]]), 0, "the miss counter lost its place");
        assert_eq!(total(&[[0, 0, 1], [1, 0, 1]]), 1, "an old excuse covers no new miss");
        assert_eq!(total(&[[1, 0, 0], [1, 1, 0]]), 1, "the miss counter ran after the look");
    }
}
