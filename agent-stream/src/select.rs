//! Narrows a replayed stream by event, filter, task, CPU and time, and keeps its counts balanced.

use std::mem::offset_of;
use std::ops::RangeInclusive;

use tripline_common::record::{GapPayload, HEADER_LEN, Header, flag, meta};

use crate::decode::escape;
use crate::filter::Expression;
use crate::filter::compiled::{Filter, Verdict};
use crate::loss::counter::StreamCounter;
use crate::loss::{Cause, Summary};
use crate::model::catalog::{Catalog, EventType};
use crate::model::record::{Record, known};
use crate::model::stream::Block;
use crate::spans::{Derivation, Pairing, Rule, SubjectFields, Threads};
use crate::{filter, spans, suggest};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the file has no event {label}; it has {known}")]
    NoSuchEvent { label: String, known: String },
    #[error(transparent)]
    Filter(#[from] filter::Error),
    #[error(transparent)]
    Span(#[from] spans::Error),
}

/// What to keep of a stream. The default keeps everything.
#[derive(Default)]
pub struct Criteria<'a> {
    /// The first choice that matches an event gives it its filters.
    pub events: Vec<EventChoice<'a>>,
    /// Each of these applies to all events that have its fields.
    pub filters: &'a [String],
    /// The events that start and end these spans are kept too.
    pub spans: &'a [spans::Spec],
    pub pids: &'a [u32],
    pub tids: &'a [u32],
    pub cpus: Option<&'a [u32]>,
    pub time: Option<RangeInclusive<u64>>,
}

/// Some events to keep, and the filters that their hits must pass.
pub struct EventChoice<'a> {
    /// What the error calls the choice if it matches no event.
    pub label: &'a str,
    pub matches: Box<dyn Fn(&EventType) -> bool + 'a>,
    pub filters: &'a [String],
}

/// Applies [`Criteria`] to each block of a stream.
pub struct Selector<'a> {
    criteria: Criteria<'a>,
    /// Only the selected events, as if no others had been captured.
    pub catalog: Catalog,
    /// What is kept of each event, by its number in the file.
    kept: Vec<Option<Kept>>,
    keeps_all: bool,
    derivation: Option<Derivation>,
    threads: Threads,
    counter: StreamCounter,
}

struct Kept {
    number: u16,
    filter: Option<Filter>,
    /// Whether it starts or ends a span, so that a hit that is left out must still close one.
    is_paired: bool,
    /// Set if it starts a span that belongs to the thread that it is about.
    subject: Option<SubjectFields>,
}

fn unknown_event(label: &str, catalog: &Catalog) -> Error {
    let mut names: Vec<_> =
        catalog.events.iter().map(|event| escape::to_text(event.name.as_bytes())).collect();
    names.sort_by_cached_key(|name| suggest::edits(label, name));
    let more =
        if names.len() > 8 { format!(" and {} more", names.len() - 8) } else { String::new() };
    names.truncate(8);
    Error::NoSuchEvent { label: label.into(), known: names.join(", ") + &more }
}

impl<'a> Selector<'a> {
    /// `whole` is the catalog of the stream that will be narrowed.
    pub fn new(criteria: Criteria<'a>, mut whole: Catalog) -> Result<Self, Error> {
        let derivation = Derivation::new(criteria.spans, &mut whole);
        let (whole, choices) = (&whole, &criteria.events);
        let unknown = choices.iter().find(|choice| !whole.events.iter().any(&choice.matches));
        if let Some(choice) = unknown {
            return Err(unknown_event(choice.label, whole));
        }
        let options = spans::Options { min_duration: 0, keep_ends: false };
        let rules = match criteria.spans {
            [] => Vec::new(),
            specs => Pairing::new(specs, options, whole)?.into_rules(),
        };

        let shared = Expression::parse_all(criteria.filters)?;
        let mut catalog = Catalog { events: Vec::new(), ..whole.clone() };
        let mut kept = Vec::new();
        for (old_number, event) in (0..).zip(&whole.events) {
            let selection = choices.iter().find(|choice| (choice.matches)(event));
            let is_default = choices.is_empty() && rules.is_empty();
            let is_paired =
                rules.iter().any(|rule| [rule.start.event, rule.end.event].contains(&old_number));
            if selection.is_none() && !is_default && !is_paired {
                kept.push(None);
                continue;
            }
            let own = Expression::parse_all(selection.map_or(&[], |choice| choice.filters))?;
            // As in a live trace, a filter for all events speaks of a span's start if it can.
            let starts = spans::starts_ended_by(&rules, old_number).filter(|_| selection.is_none());
            let mut shared = Expression::parse_all(criteria.filters)?;
            shared.retain(|filter| {
                !starts.iter().flatten().any(|&at| filter.applies_to(&whole.events[at]))
            });
            let filter = filter::compile(event, &own, &shared)?;
            let is_of_subject = |rule: &&Rule| rule.start.event == old_number;
            let subject = rules.iter().filter(is_of_subject).find_map(|rule| rule.subject.clone());
            let number = catalog.events.len() as u16;
            kept.push(Some(Kept { number, filter, is_paired, subject }));
            catalog.events.push(event.clone());
        }
        shared.iter().try_for_each(|filter| filter.check_applies(catalog.events.iter()))?;
        let is_whole =
            |kept: &Option<Kept>| kept.as_ref().is_some_and(|kept| kept.filter.is_none());
        let Criteria { pids, tids, cpus, time, .. } = &criteria;
        let narrows = !pids.is_empty() || !tids.is_empty() || cpus.is_some() || time.is_some();
        let keeps_all = !narrows && kept.iter().all(is_whole);
        let counter = StreamCounter::new(catalog.events.len());
        Ok(Self {
            criteria,
            catalog,
            kept,
            keeps_all,
            derivation,
            threads: Threads::default(),
            counter,
        })
    }

    /// Replaces the time range, which may be relative to the first record and so not known at
    /// first.
    pub fn set_time(&mut self, time: RangeInclusive<u64>) {
        (self.criteria.time, self.keeps_all) = (Some(time), false);
    }

    /// What is left of the block, with the event numbers of [`Self::catalog`].
    pub fn apply(&mut self, mut block: Block) -> Block {
        if let Some(derivation) = &mut self.derivation {
            block = derivation.apply(block);
        }
        if !self.keeps_all {
            let mut out = Vec::with_capacity(block.records.len());
            block.records().for_each(|record| self.select(&record, &mut out));
            block.records = out.into();
        }
        block.records().for_each(|record| self.counter.pass(&record));
        block
    }

    #[inline]
    fn select(&mut self, record: &Record, out: &mut Vec<u8>) {
        let (header, Criteria { pids, tids, cpus, .. }) = (&record.header, &self.criteria);
        let time = self.criteria.time.clone().unwrap_or(0..=u64::MAX);
        let on_cpu =
            |cpu| cpus.as_ref().zip(known(cpu)).is_none_or(|(all, cpu)| all.contains(&cpu));
        let mut keep = |changes: &[(usize, u16)]| {
            let start = out.len();
            out.extend_from_slice(record.bytes);
            for (offset, value) in changes {
                out[start + offset..][..2].copy_from_slice(&value.to_le_bytes());
            }
        };
        if let Some(gap) = record.gap().or_else(|| record.gap_ahead()) {
            // Nobody knows whose hits a gap held, so no task or filter can rule it out.
            if let Some(kept) = &self.kept[usize::from(gap.event)]
                && gap.cpu.is_none_or(on_cpu)
                && gap.from <= *time.end()
                && gap.ts >= *time.start()
            {
                keep(&[(HEADER_LEN + offset_of!(GapPayload, event), kept.number)]);
            }
        } else if !time.contains(&header.ts) {
            // A record outside the time range is not even counted as filtered.
        } else if header.event == meta::DEPARTURE {
            keep(&[]);
        } else if let Some(Some(kept)) = self.kept.get(meta::catalog_index(header.event)) {
            let any_task = pids.is_empty() && tids.is_empty();
            let has =
                |task: &Header| any_task || pids.contains(&task.pid) || tids.contains(&task.tid);
            let is_chosen = has(header) && on_cpu(header.cpu);
            let mut flags = header.flags | if is_chosen { 0 } else { flag::OUTSIDE };
            if cpus.is_some() && known(header.cpu).is_none() {
                flags |= flag::UNDECIDED;
            }
            if kept.is_paired && !any_task {
                self.threads.note(header);
            }
            if let Some(subject) = kept.subject.as_ref().filter(|_| on_cpu(header.cpu)) {
                let has_subject = any_task || has(&self.threads.header_of(subject, record));
                // The subject is judged by itself, whatever was decided for the running task.
                flags = flags & !flag::SUBJECT_OUTSIDE | header.flags & flag::SUBJECT_OUTSIDE;
                flags |= if has_subject { 0 } else { flag::SUBJECT_OUTSIDE };
            }
            let filter = kept.filter.as_ref().filter(|_| is_chosen || kept.is_paired);
            flags |= match filter.map(|filter| filter.verdict(record)) {
                Some(Verdict::Undecided) => flag::UNDECIDED,
                Some(Verdict::Reject) => flag::REJECTED,
                _ => 0,
            };
            let is_hit = !record.is_meta() && is_chosen && flags & flag::REJECTED == 0;
            if !is_hit && !record.is_meta() {
                self.counter.filter(kept.number);
            }
            // Another process's call or function is never the end of a chosen one's span.
            let may_close =
                has(header) || self.catalog.events[usize::from(kept.number)].is_of_kernel();
            if is_hit || kept.is_paired && may_close {
                let event = kept.number + if is_hit { 0 } else { meta::SPAN_ONLY };
                keep(&[(offset_of!(Header, event), event), (offset_of!(Header, flags), flags)]);
            }
        }
    }

    /// `stored` are the capture's own counts. They do not say when things happened, so a time range
    /// gets counts of its own, like a file that has none.
    pub fn summary(&self, stored: Option<&Summary>) -> Summary {
        let mut summary = self.counter.summary();
        let end = self.criteria.time.as_ref().map_or(u64::MAX, |time| *time.end());
        summary.ended = stored.and_then(|stored| stored.ended).map(|ended| ended.min(end));
        let Some(stored) = stored.filter(|_| self.criteria.time.is_none()) else { return summary };
        let stored = stored.events.iter().zip(&self.kept).filter(|(_, kept)| kept.is_some());
        for (counts, (stored, _)) in summary.events.iter_mut().zip(stored) {
            let damaged = stored.emitted.saturating_sub(counts.emitted + counts.filtered);
            counts.filtered += stored.filtered;
            (counts.hits, counts.skipped) = (stored.hits, stored.skipped);
            counts.lost.clone_from(&stored.lost);
            if damaged > 0 {
                *counts.lost.entry(Cause::Damaged).or_default() += damaged;
            }
        }
        summary
    }
}
