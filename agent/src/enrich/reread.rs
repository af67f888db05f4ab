//! Adds to a system call's entry what only its exit could read: some strings, and its files.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use tripline_common::lookup::AT_EXIT;
use tripline_common::record::{Header, flag, meta, section, state};
use tripline_stream::filter::compiled::{Filter, Verdict};
use tripline_stream::loss::{LossAccount, Summary};
use tripline_stream::model::record::{Record, RecordWriter, Section};
use tripline_stream::model::stream::{Block, Sink};

/// The whole stream waits for the exit, so a call that blocks for longer keeps its unreadable
/// string.
pub const LONGEST_WAIT: Duration = Duration::from_millis(250);
const MOST_HELD_BYTES: usize = 8 << 20;

struct HeldBlock {
    block: Block,
    since: Instant,
    /// The thread and time of each entry that awaits its strings.
    due: Vec<(u32, u64)>,
    /// Whether the block must be rewritten.
    touched: bool,
}

pub struct Reread {
    held: VecDeque<HeldBlock>,
    held_bytes: usize,
    /// Each thread's `REREAD` records in the held blocks, oldest first.
    answers: HashMap<u32, VecDeque<Bytes>>,
    filters: Vec<Option<Filter>>,
    account: Arc<LossAccount>,
    next: Box<dyn Sink>,
}

impl Reread {
    /// `filters` has each event's: a hit that the kernel could not decide is judged again.
    pub fn new(
        filters: Vec<Option<Filter>>,
        account: Arc<LossAccount>,
        next: Box<dyn Sink>,
    ) -> Self {
        let (held, answers) = Default::default();
        Self { held, held_bytes: 0, answers, filters, account, next }
    }

    fn answer(&self, tid: u32, after: u64) -> Option<Record<'_>> {
        let answers = self.answers.get(&tid)?;
        let is_earlier =
            |bytes: &Bytes| Record::parse(bytes).is_some_and(|answer| answer.header.ts < after);
        Record::parse(answers.get(answers.partition_point(is_earlier))?)
    }

    fn release(&mut self, all: bool) -> io::Result<()> {
        while let Some(front) = self.held.front() {
            let is_answered = || front.due.iter().all(|&(tid, ts)| self.answer(tid, ts).is_some());
            let may_wait =
                || front.since.elapsed() < LONGEST_WAIT && self.held_bytes < MOST_HELD_BYTES;
            if !all && !is_answered() && may_wait() {
                break;
            }
            let Some(HeldBlock { mut block, touched, .. }) = self.held.pop_front() else { break };
            self.held_bytes -= block.records.len();
            if touched {
                block.records = self.rewrite(&block).into();
            }
            self.next.write(&block)?;
        }
        Ok(())
    }

    fn rewrite(&mut self, block: &Block) -> Vec<u8> {
        let mut out = Vec::with_capacity(2 * block.records.len());
        for record in block.records() {
            if record.header.event == meta::REREAD {
                self.forget_oldest_answer(record.header.tid);
            } else if record.header.flags & flag::REREAD_DUE == 0 {
                out.extend_from_slice(record.bytes);
            } else {
                self.complete(&record, &mut out);
            }
        }
        out
    }

    fn forget_oldest_answer(&mut self, tid: u32) {
        if let Some(answers) = self.answers.get_mut(&tid)
            && answers.pop_front().is_some()
            && answers.is_empty()
        {
            self.answers.remove(&tid);
        }
    }

    fn complete(&mut self, entry: &Record, out: &mut Vec<u8>) {
        // If this call's answer was lost, the next is another call's. That of an exec has no
        // arguments to compare.
        let is_same_call =
            |answer: &Record| answer.payload().iter().zip(entry.payload()).all(|(a, b)| a == b);
        let answer = self.answer(entry.header.tid, entry.header.ts).filter(is_same_call);
        let text = |index| {
            let was_unreadable = entry.section(section::TEXT, index)?.state == state::UNREADABLE;
            answer?.section(section::TEXT, index).filter(|_| was_unreadable)
        };
        // Another thread has rewritten the string, or the answer is a later call's after all.
        let has_changed = |old: Section| {
            let new = answer.and_then(|answer| answer.section(section::TEXT, old.index));
            new.is_some_and(|new| old.state == state::WHOLE && new.state == old.state && new != old)
        };
        let is_in_doubt = entry.sections().filter(|old| old.kind == section::TEXT).any(has_changed);
        let (event, start) = (usize::from(entry.header.event), out.len());
        let write = |flags, out: &mut Vec<u8>| {
            let mut writer =
                RecordWriter::new(out, Header { flags, ..entry.header }, entry.payload());
            for old in entry.sections() {
                writer.section(match (old.kind, text(old.index)) {
                    (section::TEXT, Some(text)) => text,
                    (section::LOOKUP, _) if is_in_doubt => Section { state: state::CUT, ..old },
                    _ => old,
                });
            }
            for new in
                answer.iter().flat_map(Record::sections).filter(|new| new.index & AT_EXIT != 0)
            {
                writer.section(new);
            }
        };
        let flags = entry.header.flags & !(flag::REREAD_DUE | flag::UNDECIDED);
        write(flags, out);
        let filter =
            self.filters.get(event).and_then(Option::as_ref).zip(Record::parse(&out[start..]));
        match filter.map_or(Verdict::Accept, |(filter, record)| filter.verdict(&record)) {
            Verdict::Accept => {}
            Verdict::Undecided => {
                out.truncate(start);
                write(flags | flag::UNDECIDED, out);
            }
            Verdict::Reject => {
                out.truncate(start);
                self.account.count_filtered(event);
            }
        }
    }
}

impl Sink for Reread {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        let (mut due, mut touched) = (Vec::new(), false);
        for record in block.records() {
            let Header { event, flags, tid, ts, .. } = record.header;
            if event == meta::REREAD {
                self.answers
                    .entry(tid)
                    .or_default()
                    .push_back(block.records.slice_ref(record.bytes));
                touched = true;
            } else if flags & flag::REREAD_DUE != 0 {
                due.push((tid, ts));
                touched = true;
            }
        }
        self.held_bytes += block.records.len();
        self.held.push_back(HeldBlock {
            block: block.clone(),
            since: Instant::now(),
            due,
            touched,
        });
        self.release(false)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.release(false)?;
        self.next.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.release(true)?;
        self.next.finish(summary)
    }
}
