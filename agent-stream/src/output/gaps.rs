//! What an output that adds a stream up says of the hits and spans that it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use tripline_common::record::flag;

use crate::loss::{Cause, Summary};
use crate::model::record::Record;
use crate::model::span::SPAN;
use crate::model::stream::{Block, Sink};

/// The log target of warnings that `-q` does not silence, since they qualify the output itself.
pub const CAVEAT: &str = "caveat";

#[derive(Default)]
pub struct Gaps {
    /// The event and cause of each kind that was seen, and whether its hits were counted.
    seen: BTreeSet<(u16, Cause, bool)>,
    /// For each event, how many records were kept because a filter could not read a value.
    undecided: BTreeMap<u16, u64>,
}

impl Gaps {
    /// Notes the record if it is a gap or is undecided.
    #[inline]
    pub fn note(&mut self, record: &Record) {
        if let Some(gap) = record.gap() {
            let is_counted = gap.count.is_some() && gap.cause != Cause::Skipped;
            self.seen.insert((gap.event, gap.cause, is_counted));
        } else if record.header.flags & flag::UNDECIDED != 0
            && (!record.is_meta() || record.header.event == SPAN)
        {
            *self.undecided.entry(record.header.event).or_default() += 1;
        }
    }

    /// What is amiss with the events that `concerns` accepts, if anything, in sentences.
    pub fn of_events(&self, summary: &Summary, concerns: impl Fn(u16) -> bool) -> Option<String> {
        let undecided = |noun, is_span| {
            let dropped = self
                .undecided
                .iter()
                .filter(|entry| concerns(*entry.0) && (*entry.0 == SPAN) == is_span);
            let count: u64 = dropped.map(|entry| entry.1).sum();
            (count > 0).then(|| {
                format!("Undecided: {count} {noun} were kept though a filter could not tell.")
            })
        };
        sentences([
            self.losses(summary, &concerns),
            undecided("hits", false),
            undecided("spans", true),
        ])
    }

    fn losses(&self, summary: &Summary, concerns: impl Fn(u16) -> bool) -> Option<String> {
        let seen = || self.seen.iter().filter(|(event, ..)| concerns(*event));
        let mut causes = BTreeSet::from_iter(seen().map(|(_, cause, _)| *cause));
        let mut lost = 0u64;
        let counts = (0..).zip(&summary.events).filter(|(event, _)| concerns(*event));
        for (&cause, &count) in
            counts.flat_map(|(_, counts)| &counts.lost).filter(|(_, count)| **count > 0)
        {
            lost = lost.saturating_add(count);
            causes.insert(cause);
        }
        let amount = match (lost, seen().all(|(.., is_counted)| *is_counted)) {
            _ if causes.is_empty() => return None,
            (0, _) => "hits may be missing".into(),
            (_, true) => format!("{lost} hits lost"),
            (_, false) => format!("at least {lost} hits lost"),
        };
        let causes = Vec::from_iter(causes.into_iter().map(<&str>::from)).join(", ");
        Some(format!("Incomplete: the stream has gaps, with {amount} ({causes})."))
    }

    /// As [`Self::of_events`] for all events, and with the spans that were given up.
    pub fn of_spans(&self, summary: &Summary) -> Option<String> {
        let given_up: u64 =
            summary.spans.iter().map(|(_, counts)| counts.discarded + counts.evicted).sum();
        let given_up = (given_up > 0).then(|| {
            format!("Incomplete: {given_up} spans were discarded or evicted, as long ones most often are.")
        });
        sentences([self.of_events(summary, |_| true), given_up])
    }
}

fn sentences(all: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    all.into_iter().flatten().reduce(|text, next| format!("{text} {next}"))
}

/// Warns at the end of an export, since a reader of the file may never see what it lacks.
pub fn with_warning(next: Box<dyn Sink>) -> Box<dyn Sink> {
    Box::new(GapWarning { gaps: Gaps::default(), next })
}

struct GapWarning {
    gaps: Gaps,
    next: Box<dyn Sink>,
}

impl Sink for GapWarning {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        block.records().for_each(|record| self.gaps.note(&record));
        self.next.write(block)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        if let Some(sentence) = self.gaps.of_spans(summary) {
            log::warn!(target: CAVEAT, "{sentence}");
        }
        self.next.finish(summary)
    }
}
