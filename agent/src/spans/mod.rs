//! Pairs the events of an ordered stream into spans.

mod held;
mod pairer;
mod rule;
mod spec;

use std::io;

use bytes::Bytes;
use tripline_common::record::flag;

use self::pairer::{Pairer, Workspace};
pub use self::rule::{Rule, Side};
pub use self::spec::{Form, Spec};
use crate::model::books::Summary;
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::span::SpanBooks;
use crate::model::stream::{Block, Sink};

/// For all open spans. At this size the older half is evicted.
const MEMORY: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "expected 'START(KEY)..END(KEY)', or something that pairs by itself: \
         syscalls:openat, irq:softirq, uprobe:PATH:SYMBOL"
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
    #[error("{event} has no field {key} for --span; it has {known}")]
    NoKey { event: String, key: String, known: String },
    #[error(transparent)]
    Glob(#[from] globset::Error),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// In nanoseconds.
    pub min_duration: u64,
    /// Pass on the events that spans are made of, and not just the spans.
    pub keep_ends: bool,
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
    latest: u64,
    work: Workspace,
}

impl Pairing {
    pub fn new(specs: &[Spec], options: Options, catalog: &Catalog) -> Result<Self, Error> {
        let mut pairing = Self {
            specs: Vec::new(),
            pairers: Vec::new(),
            roles: vec![Roles::default(); catalog.events.len()],
            keep_ends: options.keep_ends,
            latest: 0,
            work: Workspace::default(),
        };
        pairing.work.min_duration = options.min_duration;
        for spec in specs {
            if pairing.specs.iter().any(|(text, _)| *text == spec.text) {
                continue;
            }
            let mut rules = rule::bind(spec, catalog)?;
            rules.retain(|rule| pairing.pairers.iter().all(|it| it.rule.name != rule.name));
            pairing.specs.push((spec.text.clone(), rules.len()));
            for rule in rules {
                let (start, end) = (usize::from(rule.start.event), usize::from(rule.end.event));
                pairing.roles[start].starts.push(pairing.pairers.len());
                pairing.roles[end].ends.push(pairing.pairers.len());
                pairing.pairers.push(Pairer::new(rule));
            }
        }
        Ok(pairing)
    }

    /// The event numbers of each span's start and end.
    pub fn pairs(&self) -> impl Iterator<Item = [u16; 2]> {
        self.pairers.iter().map(|it| [it.rule.start.event, it.rule.end.event])
    }

    /// The name, start and end of each span of a system call or a function. Nothing but their
    /// alternation on a thread ties such a start to its end.
    pub fn calls(&self) -> impl Iterator<Item = (&str, [u16; 2])> {
        let calls = self.pairers.iter().map(|it| &it.rule).filter(|rule| rule.is_call);
        calls.map(|rule| (rule.name.as_str(), [rule.start.event, rule.end.event]))
    }

    pub fn into_rules(self) -> Vec<Rule> {
        self.pairers.into_iter().map(|it| it.rule).collect()
    }

    /// A sink that adds spans to what it passes on.
    pub fn into_sink(self, next: Box<dyn Sink>) -> impl Sink {
        PairingSink { pairing: self, next }
    }

    /// The block with the spans that end in it.
    pub fn pair(&mut self, block: &Block) -> Block {
        self.work.frames.clone_from(&block.frames);
        for record in block.records() {
            self.latest = self.latest.max(record.header.ts);
            if let Some(gap) = record.gap().or(record.gap_ahead()) {
                self.blind(gap.event, gap.ts);
            } else if record.header.flags & flag::LATE != 0 {
                // What came before it was paired as if it had been lost.
                self.blind(record.header.event, self.latest);
            }
            self.take(&record, block);
        }
        let room = self.work.records.len();
        Block {
            records: Bytes::from(std::mem::replace(
                &mut self.work.records,
                Vec::with_capacity(room),
            )),
            wall_offset: block.wall_offset,
            frames: std::mem::take(&mut self.work.frames),
        }
    }

    fn take(&mut self, record: &Record, block: &Block) {
        let roles = self.roles.get(usize::from(record.header.event));
        let roles = roles.filter(|it| !(it.ends.is_empty() && it.starts.is_empty()));
        if roles.is_none() || self.keep_ends {
            self.work.records.extend_from_slice(record.bytes);
        }
        let Some(roles) = roles else { return };
        // Ends come first, so that one event can close a span and open the next.
        roles.ends.iter().for_each(|&at| self.pairers[at].end(record, block, &mut self.work));
        roles.starts.iter().for_each(|&at| self.pairers[at].start(record, block, &mut self.work));
        if self.work.used > MEMORY {
            self.evict_older_half();
        }
    }

    fn blind(&mut self, event: u16, until: u64) {
        let Some(roles) = self.roles.get(usize::from(event)) else { return };
        roles.ends.iter().chain(&roles.starts).for_each(|&at| self.pairers[at].blind(until));
    }

    fn evict_older_half(&mut self) {
        let mut times: Vec<_> = self.pairers.iter().flat_map(Pairer::start_times).collect();
        let middle = times.len() / 2;
        let (_, &mut median, _) = times.select_nth_unstable(middle);
        self.pairers.iter_mut().for_each(|it| it.evict(median, &mut self.work));
    }

    fn books(&self) -> Vec<(String, SpanBooks)> {
        let mut pairers = self.pairers.iter();
        let books = self.specs.iter().map(|(text, count)| {
            (text.clone(), pairers.by_ref().take(*count).map(Pairer::settled).sum())
        });
        books.collect()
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
        self.next.finish(&Summary { spans: self.pairing.books(), ..summary.clone() })
    }
}

#[cfg(test)]
mod tests;
