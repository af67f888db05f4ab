//! Pairs the events of an ordered stream into spans.

mod bind;
mod departures;
mod derive;
mod held;
mod owner;
mod pairer;
mod rule;
mod spec;

use std::io;

use bytes::Bytes;
use tripline_common::record::{flag, meta};

pub use self::bind::implied;
use self::departures::{Departed, Departures};
pub use self::derive::Derivation;
pub use self::owner::Threads;
use self::pairer::{Pairer, Workspace};
pub use self::rule::{Kind, Rule, Selecting, Side, SubjectFields};
pub use self::spec::{Form, Spec};
use crate::loss::{Cause, Summary};
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::span::SpanCounts;
use crate::model::stream::{Block, Sink};

/// When all open spans together take this many bytes, the older half is evicted.
const MEMORY: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "expected 'START(KEY)..END(KEY)', or something that pairs by itself: \
         syscalls:openat, sched:runqueue, block:request, uprobe:PATH:SYMBOL"
    )]
    Syntax,
    #[error("its start and its end need the same number of keys")]
    KeyCount,
    #[error("--span {0} compares a number with text")]
    KeyType(String),
    #[error("--span needs the event {0}, which is not in this stream")]
    NoEvent(String),
    #[error("--span {0} needs an entry event and its exit, and this stream has no such pair")]
    NoPair(String),
    #[error("this stream lacks the events of --span {0}: give that option to `tripline record`")]
    NotRecorded(String),
    #[error(
        "this capture left out hits that could end --span {0}, so it cannot be paired: \
         give that option to `tripline record`"
    )]
    Narrowed(String),
    #[error("{event} has no field {key} for --span; it has {known}")]
    NoKey { event: String, key: String, known: String },
    #[error(transparent)]
    Glob(#[from] globset::Error),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Spans that last fewer nanoseconds than this are filtered.
    pub min_duration: u64,
    /// Whether to pass on the events that spans are made of, and not just the spans.
    pub keep_ends: bool,
}

/// The starts of the spans that an event ends, if that is all that it does.
pub fn starts_ended_by(rules: &[Rule], event: u16) -> Option<Vec<usize>> {
    let ended = rules.iter().filter(|rule| rule.end.event == event);
    let starts = Vec::from_iter(ended.map(|rule| usize::from(rule.start.event)));
    (!starts.is_empty() && rules.iter().all(|rule| rule.start.event != event)).then_some(starts)
}

/// The pairers that one event ends and starts, by position.
#[derive(Clone, Default)]
struct Roles {
    ends: Vec<usize>,
    starts: Vec<usize>,
}

pub struct Pairing {
    /// Each `--span`, with how many of the pairers are its own.
    specs: Vec<(String, usize)>,
    pairers: Vec<Pairer>,
    roles: Vec<Roles>,
    keep_ends: bool,
    /// Whether any span belongs to another thread than the one that starts it.
    has_subjects: bool,
    departures: Departures,
    latest: u64,
    wall_offset: i64,
    work: Workspace,
}

impl Pairing {
    pub fn new(specs: &[Spec], options: Options, catalog: &Catalog) -> Result<Self, Error> {
        let mut pairing = Self {
            specs: Vec::new(),
            pairers: Vec::new(),
            roles: vec![Roles::default(); catalog.events.len()],
            keep_ends: options.keep_ends,
            has_subjects: false,
            departures: Departures::default(),
            latest: 0,
            wall_offset: 0,
            work: Workspace::default(),
        };
        pairing.work.min_duration = options.min_duration;
        for spec in specs {
            if pairing.specs.iter().any(|(text, _)| *text == spec.text) {
                continue;
            }
            let mut rules = bind::bind(spec, catalog)?;
            rules.retain(|rule| pairing.pairers.iter().all(|it| it.rule.name != rule.name));
            pairing.specs.push((spec.text.clone(), rules.len()));
            for rule in rules {
                if rule.lacks_ends(catalog) {
                    return Err(Error::Narrowed(rule.name));
                }
                pairing.has_subjects |= rule.subject.is_some();
                let (start, end) = (usize::from(rule.start.event), usize::from(rule.end.event));
                pairing.roles[start].starts.push(pairing.pairers.len());
                pairing.roles[end].ends.push(pairing.pairers.len());
                pairing.pairers.push(Pairer::new(rule));
            }
        }
        Ok(pairing)
    }

    pub fn into_rules(self) -> Vec<Rule> {
        self.pairers.into_iter().map(|it| it.rule).collect()
    }

    /// A sink that adds spans to what it passes on.
    pub fn into_sink(self, next: Box<dyn Sink>) -> impl Sink {
        PairingSink { pairing: self, next }
    }

    /// Returns the block with the spans that end in it.
    pub fn pair(&mut self, block: &Block) -> Block {
        self.work.frames.clone_from(&block.frames);
        self.wall_offset = block.wall_offset;
        for record in block.records() {
            self.latest = self.latest.max(record.header.ts);
            if let Some(departed) = self.departures.take_due(self.latest) {
                self.abandon(&departed, false);
            }
            if let Some(gap) = record.gap().or(record.gap_ahead()) {
                let was_seen = matches!(gap.cause, Cause::RingFull | Cause::RateLimit);
                self.mark_loss(gap.event, gap.ts, was_seen);
            } else if record.header.event == meta::DEPARTURE {
                self.departures.note(&record.header, record.payload() == [1]);
                continue;
            }
            self.take(&record, block);
        }
        self.next_block()
    }

    /// Returns the spans that are still open. The capture ended at `ended`, if that is known.
    pub fn finish(&mut self, ended: Option<u64>) -> Block {
        self.latest = self.latest.max(ended.unwrap_or(0));
        let departed = self.departures.take_until(u64::MAX);
        self.abandon(&departed, true);
        self.next_block()
    }

    /// Returns the counts of each `--span`. `kernel` is as in a [`Summary`].
    pub fn counts(&self, kernel: &[SpanCounts]) -> Vec<(String, SpanCounts)> {
        self.counts_less(kernel, |_| 0)
    }

    /// Running counts may only rise, so the starts that were counted twice are taken out at the end.
    fn counts_less(
        &self,
        kernel: &[SpanCounts],
        twice: impl Fn(&Pairer) -> u64,
    ) -> Vec<(String, SpanCounts)> {
        let of_pairer = |pairer: &Pairer| {
            let at = |side: &Side| kernel.get(usize::from(side.event)).cloned().unwrap_or_default();
            let (at_start, mut at_end) = (at(&pairer.rule.start), at(&pairer.rule.end));
            if pairer.rule.kind != Kind::Function {
                at_end = SpanCounts { filtered: at_end.filtered, ..SpanCounts::default() };
            }
            let at_start = SpanCounts { filtered: 0, ..at_start };
            let mut sum: SpanCounts = [pairer.counts.clone(), at_start, at_end].into_iter().sum();
            sum.unfinished = sum.unfinished.saturating_sub(twice(pairer));
            sum
        };
        let mut pairers = self.pairers.iter();
        let counts = self.specs.iter().map(|(text, count)| {
            (text.clone(), pairers.by_ref().take(*count).map(of_pairer).sum())
        });
        counts.collect()
    }

    /// The `--span` of each event that starts one.
    pub fn starts(&self) -> impl Iterator<Item = (&str, u16)> {
        let texts =
            self.specs.iter().flat_map(|(text, count)| std::iter::repeat_n(&**text, *count));
        texts.zip(self.pairers.iter().map(|pairer| pairer.rule.start.event))
    }

    fn next_block(&mut self) -> Block {
        let room = self.work.records.len();
        Block {
            records: Bytes::from(std::mem::replace(
                &mut self.work.records,
                Vec::with_capacity(room),
            )),
            wall_offset: self.wall_offset,
            frames: std::mem::take(&mut self.work.frames),
        }
    }

    fn take(&mut self, record: &Record, block: &Block) {
        let span_only = record.span_only();
        let record = span_only.as_ref().unwrap_or(record);
        if record.header.flags & flag::LATE != 0 {
            // What came before it was paired as if it had been lost.
            self.mark_loss(record.header.event, self.latest, true);
        }
        let roles = self.roles.get(usize::from(record.header.event));
        let roles = roles.filter(|roles| !(roles.ends.is_empty() && roles.starts.is_empty()));
        if span_only.is_none() && (roles.is_none() || self.keep_ends) {
            self.work.records.extend_from_slice(record.bytes);
        }
        let Some(roles) = roles else { return };
        if self.has_subjects {
            self.work.threads.note(&record.header);
        }
        // Ends come first, so that one event can close a span and open the next.
        roles.ends.iter().for_each(|&at| self.pairers[at].end(record, block, &mut self.work));
        roles.starts.iter().for_each(|&at| self.pairers[at].start(record, block, &mut self.work));
        if self.work.used > MEMORY {
            self.evict_older_half();
        }
    }

    fn mark_loss(&mut self, event: u16, until: u64, was_seen_by_kernel: bool) {
        let Some(roles) = self.roles.get(usize::from(event)) else { return };
        roles
            .ends
            .iter()
            .chain(&roles.starts)
            .for_each(|&at| self.pairers[at].mark_loss(until, was_seen_by_kernel));
    }

    fn evict_older_half(&mut self) {
        let mut times: Vec<_> = self.pairers.iter().flat_map(Pairer::start_times).collect();
        let middle = times.len() / 2;
        let (_, &mut median, _) = times.select_nth_unstable(middle);
        self.pairers.iter_mut().for_each(|it| it.evict(median, &mut self.work));
    }

    /// Writes the spans that will never end, oldest first.
    fn abandon(&mut self, departed: &Departed, all: bool) {
        let mut spans = Vec::new();
        for (at, pairer) in self.pairers.iter_mut().enumerate() {
            if all || pairer.rule.dies_with_thread() {
                spans.extend(pairer.abandon(departed, all).into_iter().map(|span| (at, span)));
            }
        }
        spans.sort_by_key(|(at, (held, _))| (held.header.ts, held.header.tid, *at));
        for (at, (held, left)) in spans {
            self.pairers[at].show(held, left, self.latest, &mut self.work);
        }
    }
}

struct PairingSink {
    pairing: Pairing,
    next: Box<dyn Sink>,
}

impl Sink for PairingSink {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.next.write(&self.pairing.pair(block))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.next.write(&self.pairing.finish(summary.ended))?;
        let spans = self.pairing.counts_less(&summary.kernel_spans, |pairer| pairer.counted_twice);
        self.next.finish(&Summary { spans, ..summary.clone() })
    }
}

#[cfg(test)]
mod tests;
