//! Narrows a replayed stream, and keeps its books balanced.

use std::mem::offset_of;
use std::ops::RangeInclusive;

use anyhow::Result;
use tripline_common::record::{GapPayload, HEADER_LEN, Header, flag, meta};
use tripline_stream::decode::escape;
use tripline_stream::filter::Expression;
use tripline_stream::filter::compiled::{Filter, Verdict};
use tripline_stream::loss::tally::Tally;
use tripline_stream::loss::{Cause, Summary};
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::record::{Record, known};
use tripline_stream::model::stream::Block;
use tripline_stream::spans::{Derivation, Pairing, Rule, Subject, Threads};
use tripline_stream::{filter, spans, suggest};

use super::Args;
use crate::options::Usage;
use crate::plan::selection::selects;
use crate::spec::event::EventSpec;

pub struct Selector<'a> {
    args: &'a Args,
    /// Only the selected events, as if no others had been captured.
    pub catalog: Catalog,
    /// By an event's number in the file.
    kept: Vec<Option<Kept>>,
    pub time: RangeInclusive<u64>,
    keeps_all: bool,
    derivation: Option<Derivation>,
    threads: Threads,
    tally: Tally,
}

struct Kept {
    number: u16,
    filter: Option<Filter>,
    /// Whether it starts or ends a span, so that a hit that is left out must still close one.
    is_paired: bool,
    /// Set if it starts a span that belongs to the thread that it is about.
    subject: Option<Subject>,
}

fn unknown_event(spec: &EventSpec, catalog: &Catalog) -> Usage {
    let mut names: Vec<_> =
        catalog.events.iter().map(|it| escape::to_text(it.name.as_bytes())).collect();
    names.sort_by_cached_key(|name| suggest::edits(spec.label(), name));
    let more =
        if names.len() > 8 { format!(" and {} more", names.len() - 8) } else { String::new() };
    names.truncate(8);
    Usage(format!("the file has no event {}; it has {}{more}", spec.label(), names.join(", ")))
}

impl<'a> Selector<'a> {
    pub fn new(args: &'a Args, mut whole: Catalog) -> Result<Self> {
        let derivation = Derivation::new(&args.output.analysis.span, &mut whole);
        let whole = &whole;
        let selections = &args.events.selections;
        let is_known = |spec: &&EventSpec| whole.events.iter().any(|event| selects(spec, event));
        if let Some(spec) = args.events.events().find(|spec| !is_known(spec)) {
            return Err(unknown_event(spec, whole).into());
        }
        let rules = args.output.analysis.pairing(whole, false)?.map(Pairing::into_rules);
        let rules = rules.unwrap_or_default();

        let usage = |error: filter::Error| Usage(error.to_string());
        let shared = Expression::parse_all(&args.events.global_filters).map_err(usage)?;
        let mut catalog = Catalog { events: Vec::new(), ..whole.clone() };
        let mut kept = Vec::new();
        for (old_number, event) in (0..).zip(&whole.events) {
            let selection =
                selections.iter().find(|it| it.events.iter().any(|it| selects(it, event)));
            let is_default = selections.is_empty() && rules.is_empty();
            let is_paired =
                rules.iter().any(|it| [it.start.event, it.end.event].contains(&old_number));
            if selection.is_none() && !is_default && !is_paired {
                kept.push(None);
                continue;
            }
            let own =
                Expression::parse_all(selection.map_or(&[], |it| &it.filters)).map_err(usage)?;
            // As in a live trace, a filter for all events speaks of a span's start if it can.
            let starts = spans::starts_ended_by(&rules, old_number).filter(|_| selection.is_none());
            let mut shared = Expression::parse_all(&args.events.global_filters).map_err(usage)?;
            shared
                .retain(|it| !starts.iter().flatten().any(|&at| it.applies_to(&whole.events[at])));
            let filter = filter::compile(event, &own, &shared).map_err(usage)?;
            let is_of_subject = |rule: &&Rule| rule.start.event == old_number;
            let subject = rules.iter().filter(is_of_subject).find_map(|it| it.subject.clone());
            let number = catalog.events.len() as u16;
            kept.push(Some(Kept { number, filter, is_paired, subject }));
            catalog.events.push(event.clone());
        }
        shared.iter().try_for_each(|it| it.check_applies(catalog.events.iter())).map_err(usage)?;
        let is_whole = |kept: &Option<Kept>| kept.as_ref().is_some_and(|it| it.filter.is_none());
        let narrows = !args.pid.is_empty() || !args.tid.is_empty() || args.cpus.is_some();
        let keeps_all = !narrows && args.time.is_none() && kept.iter().all(is_whole);
        let tally = Tally::new(catalog.events.len());
        Ok(Self {
            args,
            catalog,
            kept,
            time: 0..=u64::MAX,
            keeps_all,
            derivation,
            threads: Threads::default(),
            tally,
        })
    }

    pub fn apply(&mut self, mut block: Block) -> Block {
        if let Some(derivation) = &mut self.derivation {
            block = derivation.apply(block);
        }
        if !self.keeps_all {
            let mut out = Vec::with_capacity(block.records.len());
            block.records().for_each(|record| self.select(&record, &mut out));
            block.records = out.into();
        }
        block.records().for_each(|record| self.tally.pass(&record));
        block
    }

    #[inline]
    fn select(&mut self, record: &Record, out: &mut Vec<u8>) {
        let (header, Args { pid, tid, cpus, .. }) = (&record.header, self.args);
        let on_cpu = |cpu| cpus.as_ref().zip(known(cpu)).is_none_or(|(all, it)| all.contains(&it));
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
                && gap.from <= *self.time.end()
                && gap.ts >= *self.time.start()
            {
                keep(&[(HEADER_LEN + offset_of!(GapPayload, event), kept.number)]);
            }
        } else if !self.time.contains(&header.ts) {
        } else if header.event == meta::DEPARTURE {
            keep(&[]);
        } else if let Some(Some(kept)) = self.kept.get(meta::catalog_index(header.event)) {
            let any_task = pid.is_empty() && tid.is_empty();
            let has =
                |task: &Header| any_task || pid.contains(&task.pid) || tid.contains(&task.tid);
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
                self.tally.filter(kept.number);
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

    /// `stored` are the capture's own books. They do not say when things happened, so a time range
    /// gets books of its own, like a file that has none.
    pub fn summary(&self, stored: Option<&Summary>) -> Summary {
        let mut summary = self.tally.summary();
        summary.ended = stored.and_then(|it| it.ended).map(|ended| ended.min(*self.time.end()));
        let Some(stored) = stored.filter(|_| self.args.time.is_none()) else { return summary };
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
