//! Event counts for a stream or a part of one, made from its own records.

use tripline_common::record::flag;

use super::{Cause, EventCounts, Summary};
use crate::model::record::Record;
use crate::model::span::SpanCounts;

/// Hits that the kernel filtered left no record, so this does not know of them.
#[derive(Clone, Debug)]
pub struct StreamCounter(Summary);

/// Counts without the events that had none, small enough to keep many of.
#[derive(Clone, Debug, Default)]
pub struct Subtotal {
    late: u64,
    gaps: u64,
    events: Vec<(usize, EventCounts)>,
}

impl Subtotal {
    pub fn heap_size(&self) -> usize {
        self.events.capacity() * size_of::<(usize, EventCounts)>()
    }
}

impl StreamCounter {
    pub fn new(events: usize) -> Self {
        Self(Summary { events: vec![EventCounts::default(); events], ..Summary::default() })
    }

    /// Counts a record that goes on to the sink: a hit as emitted, a gap as lost or skipped.
    #[inline]
    pub fn pass(&mut self, record: &Record) {
        if let Some(counts) = self.0.events.get_mut(usize::from(record.header.event)) {
            counts.emitted += 1;
            self.0.late += u64::from(record.header.flags & flag::LATE != 0);
        } else if let Some(gap) = record.gap()
            && let Some(counts) = self.0.events.get_mut(usize::from(gap.event))
        {
            // One skip is marked for each event of its program, and counted for the first.
            self.0.gaps +=
                u64::from(gap.cause != Cause::Skipped || gap.count.is_some() || self.0.gaps == 0);
            let Some(count) = gap.count else { return };
            let total = match gap.cause {
                Cause::Skipped => counts.skipped.get_or_insert(0),
                cause => counts.lost.entry(cause).or_default(),
            };
            // Counts may come from a file; no sum of them may overflow.
            *total = total.saturating_add(count).min(MAX_COUNT);
        } else if let Some((name, added)) = SpanCounts::read(record) {
            let name = String::from_utf8_lossy(name);
            match self.0.spans.iter_mut().find(|(known, _)| *known == name) {
                Some((_, counts)) => *counts = [counts.clone(), added].into_iter().sum(),
                None => self.0.spans.push((name.into(), added)),
            }
        }
    }

    #[inline]
    pub fn filter(&mut self, event: u16) {
        self.0.events[usize::from(event)].filtered += 1;
    }

    /// Starts again from zero.
    pub fn take(&mut self) -> Subtotal {
        let Summary { late, gaps, events, .. } =
            std::mem::replace(self, Self::new(self.0.events.len())).0;
        let seen =
            events.into_iter().enumerate().filter(|(_, counts)| *counts != EventCounts::default());
        let mut events: Vec<_> = seen.collect();
        events.shrink_to_fit();
        Subtotal { late, gaps, events }
    }

    pub fn add(&mut self, part: &Subtotal) {
        self.0.late += part.late;
        self.0.gaps += part.gaps;
        for (event, EventCounts { hits: _, filtered, emitted, lost, skipped }) in &part.events {
            let counts = &mut self.0.events[*event];
            counts.filtered += filtered;
            counts.emitted += emitted;
            lost.iter().for_each(|(&cause, count)| *counts.lost.entry(cause).or_default() += count);
            skipped.inspect(|count| *counts.skipped.get_or_insert(0) += count);
        }
    }

    pub fn summary(&self) -> Summary {
        let mut summary = self.0.clone();
        for counts in &mut summary.events {
            counts.hits = counts.filtered + counts.emitted + counts.total_lost();
        }
        summary
    }
}

/// More than any machine can count to, and small enough to add up.
pub const MAX_COUNT: u64 = 1 << 56;
