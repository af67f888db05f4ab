//! The open spans of one rule.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;
use tripline_common::record::{Header, flag};
use zerocopy::IntoBytes;

use super::departures::Departed;
use super::held::HeldRecord;
use super::owner::Threads;
use super::rule::{Kind, Rule, Selecting, Side};
use crate::model::record::Record;
use crate::model::span::{Span, SpanCounts, Unfinished};
use crate::model::stream::{Block, Frame};

/// The kernel sets no return probe deeper than this, so a deeper call would take another's return.
const MAX_CALL_DEPTH: u8 = 64;
const MAX_SPARES: usize = 64;

/// The settings and buffers that all pairers share.
#[derive(Default)]
pub struct Workspace {
    pub min_duration: u64,
    /// The bytes that open spans take.
    pub used: usize,
    /// The records of the block that is being made.
    pub records: Vec<u8>,
    pub frames: Vec<Arc<Frame>>,
    pub threads: Threads,
    key: Vec<u8>,
    ends: [Vec<u8>; 2],
    end: HeldRecord,
    spares: Vec<HeldRecord>,
}

impl Workspace {
    pub fn recycle(&mut self, held: HeldRecord) {
        self.used -= held.footprint;
        if self.spares.len() < MAX_SPARES {
            self.spares.push(held);
        }
    }
}

type Identity = SmallVec<[u8; 24]>;

pub struct Pairer {
    pub rule: Rule,
    pub counts: SpanCounts,
    /// How many starts were counted as unfinished when they were replaced, and as discarded when
    /// their calls then returned.
    pub counted_twice: u64,
    /// Keys come from traced programs, so the hash is seeded.
    open: HashMap<Identity, HeldRecord>,
    /// Up to this time, a start or an end may have been lost.
    doubtful_until: Option<u64>,
    /// Up to this time, the kernel's own pairing may have missed one. Later losses cannot upset it.
    unseen_until: Option<u64>,
}

impl Pairer {
    pub fn new(rule: Rule) -> Self {
        let (counts, open) = Default::default();
        Self { rule, counts, counted_twice: 0, open, doubtful_until: None, unseen_until: None }
    }

    pub fn mark_loss(&mut self, until: u64, was_seen_by_kernel: bool) {
        self.unseen_until = self.unseen_until.max((!was_seen_by_kernel).then_some(until));
        self.doubtful_until = self.doubtful_until.max(Some(until));
    }

    fn is_in_doubt(&self, start: &HeldRecord) -> bool {
        let is_held = start.header.flags & flag::HELD != 0;
        Some(start.header.ts) <= if is_held { self.unseen_until } else { self.doubtful_until }
    }

    /// Whether this rule passes over a hit because the filter or the scope left it out.
    fn ignores(&self, flags: u16) -> bool {
        let is_left_out = flags & flag::REJECTED != 0 || flags & flag::OUTSIDE == flag::OUTSIDE;
        is_left_out && self.rule.selecting() == Selecting::Hits
    }

    fn is_unpaired(&self, flags: u16) -> bool {
        self.rule.kind == Kind::Function && flags & flag::UNPAIRED != 0
    }

    pub fn start(&mut self, record: &Record, block: &Block, work: &mut Workspace) {
        let flags = record.header.flags;
        if self.ignores(flags) || self.is_unpaired(flags) {
            return;
        }
        let outside =
            if self.rule.subject.is_some() { flag::SUBJECT_OUTSIDE } else { flag::TASK_OUTSIDE };
        let opens = flags & (flag::REJECTED | outside) == 0;
        if flags & flag::LATE != 0 || !self.identify(&self.rule.start, record, work) {
            self.counts.discarded += u64::from(opens);
            return;
        }
        let fits = self.rule.kind != Kind::NestedFunction || self.push_depth(work, true);
        let replaced = if opens && fits && self.rule.kind != Kind::Final {
            let mut held = work.spares.pop().unwrap_or_default();
            held.take(record, block, work.key.len());
            work.used += held.footprint;
            self.open.insert(work.key[..].into(), held)
        } else {
            self.counts.unfinished += u64::from(opens);
            self.open.remove(&work.key[..])
        };
        if let Some(replaced) = replaced {
            self.count_unfinished(&replaced);
            work.recycle(replaced);
        }
    }

    pub fn end(&mut self, record: &Record, block: &Block, work: &mut Workspace) {
        if self.ignores(record.header.flags) || !self.identify(&self.rule.end, record, work) {
            return;
        }
        if self.rule.kind == Kind::NestedFunction {
            self.push_depth(work, false);
        }
        let start = self.open.remove(&work.key[..]).or_else(|| self.take_exec_of_thread(record));
        if self.is_unpaired(record.header.flags) {
            self.counts.discarded += 1;
            self.counted_twice += u64::from(start.is_none());
            return start.into_iter().for_each(|start| work.recycle(start));
        }
        let Some(start) = start else { return };
        let is_rejected = record.header.flags & flag::REJECTED != 0
            && self.rule.selecting() == Selecting::BothEnds;
        if self.is_in_doubt(&start) {
            self.counts.discarded += 1;
        } else if is_rejected
            || record.header.ts.saturating_sub(start.header.ts) < work.min_duration
        {
            self.counts.filtered += 1;
        } else {
            self.counts.emitted += 1;
            work.end.take(record, block, 0);
            let [for_start, for_end] = &mut work.ends;
            let first =
                start.release(self.owner(&start, &work.threads), &mut work.frames, for_start);
            let last = work.end.release(record.header, &mut work.frames, for_end);
            if let Some((start, end)) = first.zip(last) {
                Span { name: self.rule.name.as_bytes(), start, end }.write(&mut work.records);
            }
        }
        work.recycle(start);
    }

    /// `de_thread` ends every other thread before a successful exec returns under the leader's id,
    /// so the process has only this one open.
    fn take_exec_of_thread(&mut self, exit: &Record) -> Option<HeldRecord> {
        let has_succeeded = || exit.payload().ends_with(0u64.as_bytes());
        (self.rule.kind == Kind::Exec && has_succeeded()).then_some(())?;
        let mut of_process = self.open.extract_if(|_, start| start.header.pid == exit.header.pid);
        of_process.next().map(|(_, start)| start)
    }

    fn owner(&self, start: &HeldRecord, threads: &Threads) -> Header {
        let subject = self.rule.subject.as_ref().zip(start.record());
        subject.map_or(start.header, |(subject, start)| threads.header_of(subject, &start))
    }

    pub fn start_times(&self) -> impl Iterator<Item = u64> {
        self.open.values().map(|held| held.header.ts)
    }

    /// Gives up the spans that started at or before a time.
    pub fn evict(&mut self, until: u64, work: &mut Workspace) {
        for (_, held) in self.open.extract_if(|_, held| held.header.ts <= until) {
            self.counts.evicted += 1;
            work.recycle(held);
        }
        self.open.shrink_to_fit();
    }

    /// Takes out the spans that their threads have left, with the time of that, or else all spans.
    pub fn abandon(&mut self, departed: &Departed, all: bool) -> Vec<(HeldRecord, Option<u64>)> {
        let Self { rule, open, .. } = self;
        let left = |held: &HeldRecord| {
            rule.dies_with_thread().then(|| departed.after(&held.header, rule.is_of_function()))?
        };
        let taken = open.extract_if(|_, held| all || left(held).is_some());
        taken.map(|(_, held)| (left(&held), held)).map(|(left, held)| (held, left)).collect()
    }

    /// Counts a start that has no end, and returns whether that end cannot have been lost.
    fn count_unfinished(&mut self, start: &HeldRecord) -> bool {
        let is_known = !self.is_in_doubt(start);
        *if is_known { &mut self.counts.unfinished } else { &mut self.counts.discarded } += 1;
        is_known
    }

    /// Writes an abandoned span at the time `now`.
    pub fn show(&mut self, held: HeldRecord, left: Option<u64>, now: u64, work: &mut Workspace) {
        let duration = left.unwrap_or(now).saturating_sub(held.header.ts);
        let owner = self.owner(&held, &work.threads);
        if self.count_unfinished(&held)
            && duration >= work.min_duration
            && let Some(start) = held.release(owner, &mut work.frames, &mut work.ends[0])
        {
            let (name, has_exited) = (self.rule.name.as_bytes(), left.is_some());
            Unfinished { name, start, duration, has_exited }.write(now, &mut work.records);
        }
        work.recycle(held);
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
        tid != 0 || matches!(self.rule.kind, Kind::Between | Kind::Section)
    }

    /// Adds to the key the depth of a new call or of the innermost one. Says whether it is in reach.
    fn push_depth(&self, work: &mut Workspace, is_new: bool) -> bool {
        let last = work.key.len();
        work.key.push(0);
        while self.open.contains_key(&work.key[..]) {
            work.key[last] += 1;
        }
        work.key[last] = work.key[last].saturating_sub((!is_new).into());
        work.key[last] < MAX_CALL_DEPTH
    }
}
