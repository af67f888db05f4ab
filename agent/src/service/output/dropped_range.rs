//! What a range of the stream held, so that it can be replaced by gaps if it is dropped.

use std::collections::BTreeMap;

use tripline_stream::loss::{Cause, Gap};
use tripline_stream::model::record::Record;
use tripline_stream::model::stream::Block;

#[derive(Clone, Default)]
pub struct DroppedRange {
    /// The hits of each event. A span counts as a hit of its end.
    hits: Vec<u64>,
    /// The gaps that it had already, each cause's as one.
    gaps: BTreeMap<(u16, Cause), Option<u64>>,
    times: Option<(u64, u64)>,
    wall_offset: i64,
}

impl DroppedRange {
    pub fn is_empty(&self) -> bool {
        self.times.is_none()
    }

    /// The number of events and spans in it.
    pub fn len(&self) -> u64 {
        self.hits.iter().sum()
    }

    pub fn add(&mut self, block: &Block) {
        block.records().for_each(|record| self.add_record(&record, block.wall_offset));
    }

    #[inline]
    pub fn add_record(&mut self, record: &Record, wall_offset: i64) {
        self.wall_offset = wall_offset;
        let ts = record.header.ts;
        if !record.is_meta() {
            self.count(record.header.event, 1);
        } else if let Some(span) = record.span() {
            self.count(span.end.header.event, 1);
        } else if let Some(gap) = record.gap() {
            self.note(gap.event, gap.cause, gap.count);
            self.cover(gap.from, ts);
        } else {
            return;
        }
        self.cover(ts, ts);
    }

    pub fn join(&mut self, later: Self) {
        let Some((from, to)) = later.times else { return };
        self.cover(from, to);
        self.wall_offset = later.wall_offset;
        (0..).zip(later.hits).for_each(|(event, hits)| self.count(event, hits));
        later.gaps.into_iter().for_each(|((event, cause), count)| self.note(event, cause, count));
    }

    #[inline]
    fn count(&mut self, event: u16, hits: u64) {
        let event = usize::from(event);
        self.hits.resize(self.hits.len().max(event + 1), 0);
        self.hits[event] += hits;
    }

    fn note(&mut self, event: u16, cause: Cause, count: Option<u64>) {
        let total = self.gaps.entry((event, cause)).or_default();
        *total = count.map(|count| count + total.unwrap_or(0)).or(*total);
    }

    #[inline]
    fn cover(&mut self, from: u64, to: u64) {
        let (earliest, latest) = self.times.unwrap_or((from, to));
        self.times = Some((earliest.min(from), latest.max(to)));
    }

    /// A block that says that all of it is missing.
    pub fn into_gaps(mut self) -> Block {
        for (event, hits) in (0..).zip(std::mem::take(&mut self.hits)).filter(|&(_, hits)| hits > 0)
        {
            self.note(event, Cause::Output, Some(hits));
        }
        let (from, ts) = self.times.unwrap_or_default();
        let mut records = Vec::new();
        for (&(event, cause), &count) in &self.gaps {
            Gap { from, ts, cpu: None, event, count, cause }.write(&mut records);
        }
        Block { records: records.into(), wall_offset: self.wall_offset, frames: Vec::new() }
    }

    pub fn hits(&self) -> impl Iterator<Item = (usize, u64)> {
        self.hits.iter().copied().enumerate()
    }
}
