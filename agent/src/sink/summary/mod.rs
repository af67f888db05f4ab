//! Counts, rates and distributions, written when the stream ends.

mod distribution;
mod grouping;
mod groups;
mod render;

use std::io::{self, Write};

use self::grouping::{Column, EVENT, Grouping, Item};
use self::groups::Groups;
use super::text::books;
use crate::decode::put::Put;
use crate::decode::{context, escape};
use crate::model::books::Summary;
use crate::model::catalog::{Catalog, EventKind};
use crate::model::record::Record;
use crate::model::stream::{Block, Frame, Sink};

/// The rows of a table that nobody asked for by name.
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
    /// Of `--by`, or else by event.
    grouping: Grouping,
    counts: Groups,
    /// Only without `--by`.
    processes: Option<(Grouping, Groups)>,
    durations: Groups,
    fields: Vec<(String, Column, Groups)>,
    writers: Groups,
    events: u64,
    spans: u64,
    /// Of the earliest and the latest.
    times: Option<(u64, u64)>,
    key: Vec<u8>,
}

impl Summarizer {
    /// `histograms` names numeric fields.
    pub fn new(catalog: &Catalog, by: &[String], histograms: &[String]) -> Result<Self, Error> {
        let field = |name: &String| match Column::new(name.trim(), catalog)? {
            column if column.has_numbers() => {
                Ok((escape::to_text(name.trim().as_bytes()), column, Groups::default()))
            }
            _ => Err(Error::NotNumber(name.clone())),
        };
        let (grouping, processes) = match by {
            [] => (
                Grouping::new(&[EVENT], catalog)?,
                Grouping::new(&["task.pid", "task.comm"], catalog).ok(),
            ),
            _ => (Grouping::new(by, catalog)?, None),
        };
        Ok(Self {
            catalog: catalog.clone(),
            grouping,
            counts: Groups::default(),
            processes: processes.map(|grouping| (grouping, Groups::default())),
            durations: Groups::default(),
            fields: histograms.iter().map(field).collect::<Result<_, _>>()?,
            writers: Groups::default(),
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
        let span = record.span();
        let item = match (&span, self.catalog.events.get(usize::from(record.header.event))) {
            (Some(span), _) => Item { name: span.name, start: &span.start, end: &span.end },
            (None, Some(event)) => {
                if event.kind == EventKind::Breakpoint {
                    add_writer(&mut self.writers, &mut self.key, &event.name, record, block);
                }
                Item { name: event.name.as_bytes(), start: record, end: record }
            }
            (None, None) => return,
        };
        let (from, to) = (item.start.header.ts, item.end.header.ts);
        self.times =
            Some(self.times.map_or((from, to), |(first, last)| (first.min(from), last.max(to))));

        let labels = || self.grouping.labels(item);
        self.grouping.identify(&mut self.key, item);
        if let Some(span) = span {
            self.spans += 1;
            self.durations.add(&self.key, Some(span.duration().into()), labels);
        } else {
            self.events += 1;
        }
        self.counts.add(&self.key, None, labels);
        for (_, column, groups) in &mut self.fields {
            if let Some(number) = column.number(item) {
                groups.add(&self.key, Some(number), labels);
            }
        }
        if let Some((grouping, groups)) = &mut self.processes {
            grouping.identify(&mut self.key, item);
            groups.add(&self.key, None, || grouping.labels(item));
        }
    }

    fn render(&self, summary: &Summary) -> Vec<u8> {
        let (mut out, titles) = (Vec::new(), &self.grouping.titles);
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

        render::counts(&mut out, titles, &self.counts, elapsed, usize::MAX);
        if let Some((grouping, groups)) = &self.processes {
            render::counts(&mut out, &grouping.titles, groups, elapsed, TOP);
        }
        let writer_titles = ["WATCH", "SOURCE", "FUNCTION"].map(String::from);
        render::counts(&mut out, &writer_titles, &self.writers, elapsed, usize::MAX);
        render::distributions(&mut out, "duration", titles, &self.durations, render::duration);
        for (name, _, groups) in &self.fields {
            render::distributions(&mut out, name, titles, groups, |number| number.to_string());
        }
        out.push(b'\n');
        books::put(&mut out, &self.catalog, summary);
        out
    }
}

/// What the kernel wrote for a program counts against the program's line, where that is known.
fn add_writer(
    writers: &mut Groups,
    key: &mut Vec<u8>,
    watch: &str,
    record: &Record,
    block: &Block,
) {
    let stack =
        || context::frames(record).into_iter().flatten().filter_map(|at| block.frames.get(at));
    let blank = Frame::default();
    let frame = stack().find(|it| !it.kernel).or_else(|| stack().next()).map_or(&blank, |it| it);
    key.clear();
    key.put(watch.as_bytes());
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
    writers.add(key, None, || key.split(|&byte| byte == 0).map(escape::to_text).collect());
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
