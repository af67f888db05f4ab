//! The open spans of one rule.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;
use tripline_common::record::flag;

use super::held::Held;
use super::rule::{Rule, Side};
use crate::model::record::Record;
use crate::model::span::{Span, SpanBooks};
use crate::model::stream::{Block, Frame};

/// The kernel sets no return probe deeper than this, so a deeper call would take another's return.
const MAX_CALL_DEPTH: usize = 64;
const MAX_SPARES: usize = 64;

/// What all rules share.
#[derive(Default)]
pub struct Workspace {
    pub min_duration: u64,
    /// The bytes that open spans take.
    pub used: usize,
    /// The block being made.
    pub records: Vec<u8>,
    pub frames: Vec<Arc<Frame>>,
    key: Vec<u8>,
    ends: [Vec<u8>; 2],
    end: Held,
    spares: Vec<Held>,
}

impl Workspace {
    fn recycle(&mut self, held: Held, key_len: usize) {
        self.used -= held.footprint() + key_len;
        if self.spares.len() < MAX_SPARES {
            self.spares.push(held);
        }
    }
}

type Identity = SmallVec<[u8; 24]>;

pub struct Pairer {
    pub rule: Rule,
    pub books: SpanBooks,

    /// Innermost last. Keys come from traced programs, so the hash is seeded.
    open: HashMap<Identity, SmallVec<[Held; 1]>>,
    /// Up to this time, a start or an end may have been lost.
    blind_until: Option<u64>,
}

impl Pairer {
    pub fn new(rule: Rule) -> Self {
        let (books, open) = Default::default();
        Self { rule, books, open, blind_until: None }
    }

    pub fn blind(&mut self, until: u64) {
        self.blind_until = self.blind_until.max(Some(until));
    }

    pub fn start(&mut self, record: &Record, block: &Block, work: &mut Workspace) {
        if record.header.flags & flag::LATE != 0 || !self.identify(&self.rule.start, record, work) {
            self.books.discarded += 1;
            return;
        }
        let calls = self.open.entry(work.key[..].into()).or_default();
        let in_doubt = |held: &Held| Some(held.ts) <= self.blind_until;
        while let Some(last) = calls.last()
            && (!self.rule.nests || in_doubt(last))
        {
            *if in_doubt(last) { &mut self.books.discarded } else { &mut self.books.unfinished } +=
                1;
            work.recycle(calls.pop().expect("it has a last"), work.key.len());
        }
        if calls.len() == MAX_CALL_DEPTH {
            self.books.unfinished += 1;
            return;
        }
        let mut held = work.spares.pop().unwrap_or_default();
        held.take(record, block);
        work.used += held.footprint() + work.key.len();
        calls.push(held);
    }

    pub fn end(&mut self, record: &Record, block: &Block, work: &mut Workspace) {
        if !self.identify(&self.rule.end, record, work) {
            return;
        }
        let Some((key, mut calls)) = self.open.remove_entry(&work.key[..]) else { return };
        let Some(start) = calls.pop() else { return };
        if !calls.is_empty() {
            self.open.insert(key, calls);
        }
        if Some(start.ts) <= self.blind_until {
            self.books.discarded += 1;
        } else if record.header.ts.saturating_sub(start.ts) < work.min_duration {
            self.books.filtered += 1;
        } else {
            self.books.emitted += 1;
            work.end.take(record, block);
            let [for_start, for_end] = &mut work.ends;
            let first = start.release(&mut work.frames, for_start);
            if let Some((start, end)) = first.zip(work.end.release(&mut work.frames, for_end)) {
                Span { name: self.rule.name.as_bytes(), start, end }.write(&mut work.records);
            }
        }
        work.recycle(start, work.key.len());
    }

    pub fn start_times(&self) -> impl Iterator<Item = u64> {
        self.open.values().flatten().map(|held| held.ts)
    }

    /// Gives up the spans that started at or before a time.
    pub fn evict(&mut self, until: u64, work: &mut Workspace) {
        self.open.retain(|key, calls| {
            let old = calls.partition_point(|held| held.ts <= until);
            self.books.evicted += old as u64;
            calls.drain(..old).for_each(|held| work.recycle(held, key.len()));
            !calls.is_empty()
        });
        self.open.shrink_to_fit();
    }

    /// The books, were the stream to end now.
    pub fn settled(&self) -> SpanBooks {
        let open = self.start_times().count() as u64;
        let in_doubt = self.start_times().filter(|&ts| Some(ts) <= self.blind_until).count() as u64;
        let SpanBooks { discarded, unfinished, .. } = self.books;
        SpanBooks {
            discarded: discarded + in_doubt,
            unfinished: unfinished + open - in_doubt,
            ..self.books
        }
    }

    /// Puts the record's key in the workspace, and says whether it is known.
    fn identify(&self, side: &Side, record: &Record, work: &mut Workspace) -> bool {
        work.key.clear();
        if !side.keys.is_empty() {
            return side.keys.iter().all(|key| key.put_identity(&mut work.key, record));
        }
        let (tid, cpu) = (record.header.tid, record.header.cpu);
        work.key.extend_from_slice(&tid.to_ne_bytes());
        // A thread with no id here, such as an idle one, is known by its CPU if it cannot move.
        if tid == 0 {
            work.key.extend_from_slice(&cpu.to_ne_bytes());
        }
        tid != 0 || !self.rule.is_call
    }
}
