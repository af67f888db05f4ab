//! Counts, rates and distributions, written when the stream ends.

mod distribution;
mod grouping;
mod groups;
mod number;
mod render;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use self::grouping::{Column, EVENT, GroupColumns, RowItem};
use self::groups::{Groups, MEMORY};
use self::render::Heading;
use super::gaps::Gaps;
use super::text::counts;
use super::weight::{WeightUnit, Weights};
use crate::decode::put::Put;
use crate::decode::{escape, stack};
use crate::loss::Summary;
use crate::model::catalog::{Catalog, EventKind};
use crate::model::record::Record;
use crate::model::stream::{Block, Frame, Sink};

/// The most rows in a table that the user did not ask for by name.
const TOP: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no event has a field {name}; there are {known}")]
    NoField { name: String, known: String },
    #[error("--hist needs a number, and {0} is not one")]
    NotNumber(String),
}

pub struct Summarizer {
    catalog: Catalog,
    weights: Weights,
    /// The columns of `--by`, or else the event's name.
    grouping: GroupColumns,
    /// The columns of the table of processes, which is shown only without `--by`.
    processes: Option<GroupColumns>,
    /// The fields of `--hist`.
    fields: Vec<(String, Column)>,
    /// The tables of each unit. Spans are counted with the hits.
    tables: BTreeMap<WeightUnit, Tables>,
    gaps: Gaps,
    events: u64,
    spans: u64,
    /// The times of the earliest and the latest record.
    times: Option<(u64, u64)>,
    key: Vec<u8>,
}

/// The tables of one unit.
struct Tables {
    counts: Groups,
    processes: Groups,
    writers: Groups,
    durations: Groups,
    /// The spans that had begun before the capture, and those that had not ended by its end.
    began_earlier: Groups,
    unfinished: Groups,
    /// The fields of `--hist`, for the unfinished spans.
    unfinished_fields: Vec<Groups>,
    fields: Vec<Groups>,
}

impl Summarizer {
    /// `histograms` names numeric fields.
    pub fn new(catalog: &Catalog, by: &[String], histograms: &[String]) -> Result<Self, Error> {
        let field = |name: &String| match Column::new(name.trim(), catalog)? {
            column if column.has_numbers() => Ok((escape::to_text(name.trim().as_bytes()), column)),
            _ => Err(Error::NotNumber(name.clone())),
        };
        let (grouping, processes) = match by {
            [] => (
                GroupColumns::new(&[EVENT], catalog)?,
                GroupColumns::new(&["task.pid", "task.comm"], catalog).ok(),
            ),
            _ => (GroupColumns::new(by, catalog)?, None),
        };
        let weights = Weights::new(catalog);
        let units = (0..catalog.events.len() as u16).map(|event| weights.unit(event));
        let mut units = BTreeSet::from_iter(units);
        let memory = MEMORY / units.len().max(1);
        let tables = || Tables {
            counts: Groups::new(memory),
            processes: Groups::new(memory),
            writers: Groups::new(memory),
            durations: Groups::new(memory),
            began_earlier: Groups::new(memory),
            unfinished: Groups::new(memory),
            unfinished_fields: histograms.iter().map(|_| Groups::new(memory)).collect(),
            fields: histograms.iter().map(|_| Groups::new(memory)).collect(),
        };
        units.insert(WeightUnit::Hits);
        Ok(Self {
            catalog: catalog.clone(),
            weights,
            grouping,
            processes,
            fields: histograms.iter().map(field).collect::<Result<_, _>>()?,
            tables: units.into_iter().map(|unit| (unit, tables())).collect(),
            gaps: Gaps::default(),
            events: 0,
            spans: 0,
            times: None,
            key: Vec::new(),
        })
    }

    pub fn into_sink(self, out: impl Write + Send) -> impl Sink {
        SummarySink { summarizer: self, out }
    }

    fn add(&mut self, record: &Record, block: &Block) {
        self.gaps.note(record);
        let (span, unit) = (record.span(), self.weights.unit(record.header.event));
        let tables = self.tables.get_mut(&unit).expect("every unit has tables");
        let weight = self.weights.of(record);
        if let Some(open) = record.unfinished() {
            let item = RowItem { name: open.name, start: &open.start, end: &open.start };
            let labels = || self.grouping.labels(item);
            self.grouping.identify(&mut self.key, item);
            tables.unfinished.add(&self.key, 1, Some(open.duration.into()), labels);
            for ((_, column), groups) in self.fields.iter().zip(&mut tables.unfinished_fields) {
                column.number(item).inspect(|&number| groups.add(&self.key, 1, number, labels));
            }
            return;
        }
        let item = match (&span, self.catalog.events.get(usize::from(record.header.event))) {
            (Some(span), _) => RowItem { name: span.name, start: &span.start, end: &span.end },
            (None, Some(event)) => {
                if event.kind == EventKind::Breakpoint {
                    identify_writer(&mut self.key, &event.name, record, block);
                    let labels =
                        || self.key.split(|&byte| byte == 0).map(escape::to_text).collect();
                    tables.writers.add(&self.key, weight, None, labels);
                }
                RowItem { name: event.name.as_bytes(), start: record, end: record }
            }
            (None, None) => return,
        };
        if let Some(span) = span.filter(|span| !span.is_whole()) {
            self.grouping.identify(&mut self.key, item);
            let labels = || self.grouping.labels(item);
            return tables.began_earlier.add(&self.key, 1, Some(span.duration().into()), labels);
        }
        let (from, to) = (item.start.header.ts, item.end.header.ts);
        self.times =
            Some(self.times.map_or((from, to), |(first, last)| (first.min(from), last.max(to))));

        let labels = || self.grouping.labels(item);
        self.grouping.identify(&mut self.key, item);
        if let Some(span) = span {
            self.spans += 1;
            tables.durations.add(&self.key, weight, Some(span.duration().into()), labels);
        } else {
            self.events += 1;
        }
        tables.counts.add(&self.key, weight, None, labels);
        for ((name, column), groups) in self.fields.iter().zip(&mut tables.fields) {
            if let Some(number) = column.number(item) {
                // A period is the sample's own, and not that of each occurrence it stands for.
                let weight = if unit != WeightUnit::Hits && name == "period" { 1 } else { weight };
                groups.add(&self.key, weight, number, labels);
            }
        }
        if let Some(grouping) = &self.processes {
            grouping.identify(&mut self.key, item);
            tables.processes.add(&self.key, weight, None, || grouping.labels(item));
        }
    }

    fn render(&self, summary: &Summary) -> Vec<u8> {
        let mut out = Vec::new();
        let elapsed = self.times.map_or(0, |(first, last)| last.saturating_sub(first));
        let counted = match (self.events, self.spans) {
            (events, 0) => format!("{events} events"),
            (0, spans) => format!("{spans} spans"),
            (events, spans) => format!("{events} events and {spans} spans"),
        };
        out.put_display(format_args!(
            "{counted}, {} from the first to the last\n",
            render::duration(elapsed.into())
        ));
        for (&unit, tables) in &self.tables {
            let gaps = match unit {
                WeightUnit::Hits if !summary.spans.is_empty() => self.gaps.of_spans(summary),
                _ => self.gaps.of_events(summary, |event| self.weights.unit(event) == unit),
            };
            if let Some(name) = unit.name(&self.catalog).filter(|_| !tables.counts.is_empty()) {
                let counted =
                    if unit.is_time(&self.catalog) { "nanoseconds" } else { "occurrences" };
                out.put_display(format_args!(
                    "\n{name}, in {counted} as its samples' periods add up:\n"
                ));
            }
            if let Some(gaps) = gaps.as_ref().filter(|_| tables.counts.is_empty()) {
                out.put_display(format_args!("{gaps}\n"));
            }
            self.put_tables(&mut out, tables, gaps.as_deref(), elapsed);
        }
        out.push(b'\n');
        counts::put(&mut out, &self.catalog, summary);
        out
    }

    fn put_tables(&self, out: &mut Vec<u8>, tables: &Tables, gaps: Option<&str>, elapsed: u64) {
        let heading = Heading { titles: &self.grouping.titles, gaps };
        render::counts(out, heading, &tables.counts, elapsed, usize::MAX);
        if let Some(GroupColumns { titles, .. }) = &self.processes {
            render::counts(out, Heading { titles, gaps }, &tables.processes, elapsed, TOP);
        }
        let titles = &["WATCH", "SOURCE", "FUNCTION"].map(String::from);
        render::counts(out, Heading { titles, gaps }, &tables.writers, elapsed, usize::MAX);
        render::distributions(out, "duration", heading, &tables.durations, render::duration);
        for ((name, _), groups) in self.fields.iter().zip(&tables.fields) {
            render::distributions(out, name, heading, groups, |number| number.to_string());
        }
        let partial = [
            ("began earlier, time since", &tables.began_earlier),
            ("unfinished, time so far", &tables.unfinished),
        ];
        for (what, groups) in partial {
            render::percentiles(out, what, heading, groups, render::duration);
        }
        for ((name, _), groups) in self.fields.iter().zip(&tables.unfinished_fields) {
            let what = format!("unfinished, {name}");
            render::percentiles(out, &what, heading, groups, |number| number.to_string());
        }
    }
}

/// What the kernel wrote for a program counts against the program's line, where that is known.
fn identify_writer(key: &mut Vec<u8>, watchpoint: &str, record: &Record, block: &Block) {
    let stack =
        || stack::frames(record).into_iter().flatten().filter_map(|at| block.frames.get(at));
    let blank = Frame::default();
    let frame = stack()
        .find(|frame| !frame.kernel)
        .or_else(|| stack().next())
        .map_or(&blank, |frame| frame);
    key.clear();
    key.put(watchpoint.as_bytes());
    key.push(0);
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => {
            key.put(file.as_bytes());
            key.push(b':');
            key.put_unsigned(line.into());
        }
        (_, _, Some(module)) if frame.symbol.is_none() => {
            key.put(module.as_bytes());
            key.push(b'+');
            key.put_hex(frame.offset);
        }
        _ => key.put_hex(frame.ip),
    }
    key.push(0);
    key.put(frame.symbol.as_deref().unwrap_or("?").as_bytes());
}

struct SummarySink<W> {
    summarizer: Summarizer,
    out: W,
}

impl<W: Write + Send> Sink for SummarySink<W> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        block.records().for_each(|record| self.summarizer.add(&record, block));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.out.write_all(&self.summarizer.render(summary))?;
        self.out.flush()
    }
}
