//! Checks numbered events: none repeated or out of order, and none missing without a marked gap.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::Stream;
use crate::lseek::EVENT;

/// Events that each of several sources numbers 0, 1, 2...
#[derive(Default)]
pub struct Sequences {
    /// Each source's next number, and the time of its last event.
    sources: BTreeMap<i64, (u64, u64)>,
    holes: Vec<Hole>,
    gaps: Vec<RangeInclusive<u64>>,
}

#[derive(Debug)]
struct Hole {
    missing: u64,
    between: RangeInclusive<u64>,
}

impl Sequences {
    /// Those of `workload lseek`'s threads in a trace.
    #[track_caller]
    pub fn of_seeks(trace: &Stream) -> Self {
        let number = |value: &serde_json::Value| value.as_u64().expect("it is a number");
        let mut sequences = Self::default();
        for event in trace.events(EVENT) {
            let (fd, offset) = (&event["fields"]["fd"], &event["fields"]["offset"]);
            sequences.event(number(fd) as i64, number(offset), number(&event["ts"]));
        }
        for gap in trace.gaps(EVENT) {
            sequences.gap(number(&gap["from"])..=number(&gap["ts"]));
        }
        sequences
    }

    #[track_caller]
    pub fn event(&mut self, source: i64, number: u64, ts: u64) {
        let (next, last_ts) = self.sources.entry(source).or_default();
        assert!(number >= *next, "source {source} gave {number} at {ts}, when {next} was due");
        if number > *next {
            self.holes.push(Hole { missing: number - *next, between: *last_ts..=ts });
        }
        (*next, *last_ts) = (number + 1, ts);
    }

    pub fn gap(&mut self, during: RangeInclusive<u64>) {
        self.gaps.push(during);
    }

    /// Says that there were this many sources, and that each made `count` events.
    #[track_caller]
    pub fn ended(mut self, sources: usize, count: u64) -> Self {
        assert_eq!(self.sources.len(), sources, "sources seen");
        for source in self.sources.clone().into_keys() {
            self.event(source, count, u64::MAX);
        }
        self
    }

    /// Asserts that a gap is marked wherever events are missing, and returns how many are.
    #[track_caller]
    pub fn assert_gaps_marked(&self) -> u64 {
        for hole @ Hole { between, .. } in &self.holes {
            let overlaps = |gap: &RangeInclusive<u64>| {
                gap.start() <= between.end() && between.start() <= gap.end()
            };
            assert!(self.gaps.iter().any(overlaps), "silent loss: {hole:?}, gaps {:?}", self.gaps);
        }
        self.holes.iter().map(|hole| hole.missing).sum()
    }
}
