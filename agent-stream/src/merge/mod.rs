//! Merges records from many CPUs into time order. No I/O and no clock: the caller says how far it
//! is safe to go.
//!
//! Input is cut into sorted runs, and a run joins the first lane of its CPU that it continues.
//! A CPU's batches therefore make one lane, and writers that nested inside them a second.
//!
//! ```text
//!  cpu 0, lane 0   [10 12 15] [18 21]        |
//!  cpu 0, lane 1   [13]                      | watermark
//!  cpu 1, lane 2   [11 14] [16 19 22]        |  25]
//!                   \________ heap of lane heads ________/ -> 10 11 12 13 14 ...
//! ```

mod debug;
mod lane;
mod pool;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use bytes::Bytes;
use foldhash::HashMap;
use tripline_common::record::{HEADER_LEN, Header, flag};

use self::lane::{Lane, SortKey, SortedRun};
use self::pool::{CHUNK_LEN, ChunkPool};

/// How far a flush goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flush {
    /// Everything older than the watermark, a time before which no more records can arrive.
    Round { watermark: u64, held_by: u32 },
    /// The older half of the time that the queue spans, with no proof. For a full queue only.
    Half,
    /// Everything.
    Final,
}

pub struct Merger {
    capacity: usize,
    debug: u8,
    lanes: Vec<Lane>,
    lanes_of_cpu: HashMap<u32, Vec<usize>>,
    /// The first record of each lane that has one.
    heads: BinaryHeap<Reverse<(SortKey, usize)>>,
    queue: ChunkPool,
    blocks: ChunkPool,
    runs_seen: u64,
    held_bytes: usize,
    held_events: usize,
    newest_queued: u64,
    newest_flushed: u64,
}

impl Merger {
    /// `capacity` is in bytes, and `debug` is the level of `--queue-debug`.
    pub fn new(capacity: usize, debug: u8) -> Self {
        Self {
            capacity,
            debug,
            lanes: Vec::new(),
            lanes_of_cpu: HashMap::default(),
            heads: BinaryHeap::new(),
            queue: ChunkPool::default(),
            blocks: ChunkPool::default(),
            runs_seen: 0,
            held_bytes: 0,
            held_events: 0,
            newest_queued: 0,
            newest_flushed: 0,
        }
    }

    pub fn set_debug(&mut self, level: u8) {
        self.debug = level;
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// A caller that finds the queue full must flush before it pushes more.
    pub fn is_full(&self) -> bool {
        self.held_bytes >= self.capacity
    }

    /// Queues one CPU's records, in any order, up to the first malformed one. Returns the
    /// timestamp of the last.
    pub fn push(&mut self, cpu: u32, mut records: &[u8]) -> Option<u64> {
        let mut last = None;
        while let Some(sorted) = lane::sorted_prefix(records, CHUNK_LEN) {
            let (bytes, rest) = records.split_at(sorted.len);
            records = rest;
            if self.queue.make_room(bytes.len()) && self.debug >= 1 {
                debug::growth(self.queue.allocated(), self.capacity);
            }
            if self.debug >= 2 {
                debug::queued(bytes, self.held_events);
            }
            self.queue.current().extend_from_slice(bytes);
            self.runs_seen += 1;
            let run = SortedRun { bytes: self.queue.take(), number: self.runs_seen };
            self.held_bytes += sorted.len;
            self.held_events += sorted.events;
            self.newest_queued = self.newest_queued.max(sorted.last);
            self.enqueue(cpu, run, sorted.first, sorted.last);
            last = Some(sorted.last);
        }
        last
    }

    fn enqueue(&mut self, cpu: u32, run: SortedRun, first: u64, last: u64) {
        let candidates = self.lanes_of_cpu.entry(cpu).or_default();
        let continued = candidates.iter().copied().find(|&lane| self.lanes[lane].accepts(first));
        let index = continued.unwrap_or_else(|| {
            candidates.push(self.lanes.len());
            self.lanes.push(Lane::new(cpu));
            self.lanes.len() - 1
        });
        if let Some(head) = self.lanes[index].push(run, last) {
            self.heads.push(Reverse((head, index)));
        }
    }

    /// Hands over records in order of time, CPU and arrival, as blocks of at most 128 KiB.
    /// A record older than one already handed over is marked late.
    pub fn flush(&mut self, flush: Flush, mut emit: impl FnMut(Bytes)) {
        let oldest = self.heads.peek().map(|Reverse((key, _))| key.ts());
        let limit = match (flush, oldest) {
            (Flush::Final, _) => u64::MAX,
            (Flush::Round { watermark, .. }, Some(oldest)) if oldest < watermark => watermark - 1,
            (Flush::Half, Some(oldest)) => oldest + (self.newest_queued - oldest) / 2,
            _ => return,
        };
        if self.debug >= 1 {
            debug::before_flush(flush, self.held_events, limit, self.newest_queued);
        }
        self.merge_up_to(SortKey::last_at(limit), &mut emit);
        if !self.blocks.current().is_empty() {
            emit(self.blocks.take());
        }
        if self.debug >= 1 {
            debug::after_flush(self.held_events, self.newest_queued, self.newest_flushed);
        }
    }

    fn merge_up_to(&mut self, limit: SortKey, emit: &mut impl FnMut(Bytes)) {
        loop {
            // The heap's first two children hold the runner-up, which ends the leader's turn.
            let rivals = self.heads.as_slice().iter().skip(1).take(2);
            let bound = rivals.fold(limit, |bound, Reverse((key, _))| bound.min(*key));
            let Some(mut leader) = self.heads.peek_mut().filter(|head| head.0.0 <= limit) else {
                return;
            };
            let Reverse((head, index)) = *leader;
            let lane = &mut self.lanes[index];
            let late = head.ts() < self.newest_flushed;
            let (turn, sorted) = lane.peek_up_to(if late { head } else { bound });

            if self.blocks.room() < turn.len() {
                if !self.blocks.current().is_empty() {
                    emit(self.blocks.take());
                }
                self.blocks.make_room(turn.len());
            }
            let out = self.blocks.current();
            let start = out.len();
            out.extend_from_slice(turn);
            if late {
                mark_late(&mut out[start..]);
            }
            self.newest_flushed = self.newest_flushed.max(sorted.last);
            self.held_bytes -= sorted.len;
            self.held_events -= sorted.events;
            match lane.advance(sorted.len) {
                Some(next) => leader.0.0 = next,
                None => drop(PeekMut::pop(leader)),
            }
        }
    }
}

#[cold]
fn mark_late(mut records: &mut [u8]) {
    while let Some((_, size)) = lane::time_and_size(records) {
        records[..HEADER_LEN][std::mem::offset_of!(Header, flags)] |= flag::LATE as u8;
        records = &mut records[size..];
    }
}
