//! Narrows a replayed stream, and keeps its books balanced.

use std::mem::offset_of;
use std::ops::RangeInclusive;

use anyhow::Result;
use tripline_common::record::{GapPayload, HEADER_LEN, Header, flag};

use super::Args;
use crate::decode::escape;
use crate::filter::{self, Expression};
use crate::model::books::{Cause, Summary};
use crate::model::catalog::Catalog;
use crate::model::filter::{Filter, Verdict};
use crate::model::record::Record;
use crate::model::spec::EventSpec;
use crate::model::stream::Block;
use crate::model::tally::Tally;
use crate::options::Usage;
use crate::options::selects;

pub struct Selector<'a> {
    args: &'a Args,
    /// Only the selected events, as if no others had been captured.
    pub catalog: Catalog,
    /// By an event's number in the file.
    kept: Vec<Option<Kept>>,
    pub time: RangeInclusive<u64>,
    keeps_all: bool,
    tally: Tally,
}

struct Kept {
    number: u16,
    filter: Option<Filter>,
}

fn unknown_event(spec: &EventSpec, catalog: &Catalog) -> Usage {
    let mut names: Vec<_> =
        catalog.events.iter().map(|it| escape::to_text(it.name.as_bytes())).collect();
    names.sort_by_cached_key(|name| strsim::osa_distance(spec.label(), name));
    let more =
        if names.len() > 8 { format!(" and {} more", names.len() - 8) } else { String::new() };
    names.truncate(8);
    Usage(format!("the file has no event {}; it has {}{more}", spec.label(), names.join(", ")))
}

impl<'a> Selector<'a> {
    pub fn new(args: &'a Args, whole: &Catalog) -> Result<Self> {
        let selections = &args.events.selections;
        let is_known = |spec: &&EventSpec| whole.events.iter().any(|event| selects(spec, event));
        if let Some(spec) = args.events.events().find(|spec| !is_known(spec)) {
            return Err(unknown_event(spec, whole).into());
        }
        args.output.analysis.check_narrowing(whole, &args.events, args.cpus.is_some())?;
        let pairing = args.output.analysis.pairing(whole, false)?;
        let paired: Vec<_> = pairing.iter().flat_map(|pairing| pairing.pairs()).flatten().collect();

        let usage = |error: filter::Error| Usage(error.to_string());
        let shared = Expression::parse_all(&args.events.global_filters).map_err(usage)?;
        let mut catalog = Catalog { events: Vec::new(), ..whole.clone() };
        let mut kept = Vec::new();
        for (old_number, event) in (0..).zip(&whole.events) {
            let selection =
                selections.iter().find(|it| it.events.iter().any(|it| selects(it, event)));
            let is_default = selections.is_empty() && pairing.is_none();
            if selection.is_none() && !is_default && !paired.contains(&old_number) {
                kept.push(None);
                continue;
            }
            let own =
                Expression::parse_all(selection.map_or(&[], |it| &it.filters)).map_err(usage)?;
            let filter = filter::compile(event, &own, &shared).map_err(usage)?;
            kept.push(Some(Kept { number: catalog.events.len() as u16, filter }));
            catalog.events.push(event.clone());
        }
        shared.iter().try_for_each(|it| it.check_applies(catalog.events.iter())).map_err(usage)?;
        let is_whole = |kept: &Option<Kept>| kept.as_ref().is_some_and(|it| it.filter.is_none());
        let narrows = !args.pid.is_empty() || !args.tid.is_empty() || args.cpus.is_some();
        let keeps_all = !narrows && args.time.is_none() && kept.iter().all(is_whole);
        let tally = Tally::new(catalog.events.len());
        Ok(Self { args, catalog, kept, time: 0..=u64::MAX, keeps_all, tally })
    }

    pub fn apply(&mut self, mut block: Block) -> Block {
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
        let on_cpu = |cpu| cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu));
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
        } else if let Some(Some(kept)) = self.kept.get(usize::from(header.event))
            && self.time.contains(&header.ts)
        {
            let any_task = pid.is_empty() && tid.is_empty();
            let in_task = any_task || pid.contains(&header.pid) || tid.contains(&header.tid);
            let verdict = match &kept.filter {
                _ if !in_task || !on_cpu(header.cpu) => Verdict::Reject,
                Some(filter) => filter.verdict(record),
                None => Verdict::Accept,
            };
            let flags = match verdict {
                Verdict::Accept => header.flags,
                Verdict::Undecided => header.flags | flag::UNDECIDED,
                Verdict::Reject => return self.tally.filter(kept.number),
            };
            keep(&[(offset_of!(Header, event), kept.number), (offset_of!(Header, flags), flags)]);
        }
    }

    /// `stored` are the capture's own books. They do not say when things happened, so a time range
    /// gets books of its own, like a file that has none.
    pub fn summary(&self, stored: Option<&Summary>) -> Summary {
        let mut summary = self.tally.summary();
        let Some(stored) = stored.filter(|_| self.args.time.is_none()) else { return summary };
        let stored = stored.events.iter().zip(&self.kept).filter(|(_, kept)| kept.is_some());
        for (books, (stored, _)) in summary.events.iter_mut().zip(stored) {
            let damaged = stored.emitted.saturating_sub(books.emitted + books.filtered);
            books.filtered += stored.filtered;
            (books.hits, books.skipped) = (stored.hits, stored.skipped);
            books.lost.clone_from(&stored.lost);
            if damaged > 0 {
                *books.lost.entry(Cause::Damaged).or_default() += damaged;
            }
        }
        summary
    }
}
