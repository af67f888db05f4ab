//! The flight recorder: keeps the latest chunks in memory, and writes them when asked.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::chunk::Chunk;
use super::decode::ChunkDecoder;
use super::encode::ChunkEncoder;
use super::timer::Timed;
use super::writer::ChunkFile;
use crate::loss::Summary;
use crate::loss::counter::StreamCounter;
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::stream::{Block, Sink};

/// Time for the last events of a tail to come through the merger and the stages that hold blocks.
const TAIL_GRACE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub struct FlightLimits {
    pub window: Duration,
    /// How long to go on after a trigger.
    pub tail: Duration,
    /// The most bytes that the compressed window may take.
    pub max_bytes: usize,
}

/// Gives the reason when a record is to set off a snapshot.
pub type Trigger = Box<dyn FnMut(&Record) -> Option<String> + Send>;

/// Where snapshots go. Each is a whole recording.
pub trait Snapshots: Send {
    /// Whether to write another.
    fn wants_more(&self) -> bool;

    fn create(&mut self) -> io::Result<Box<dyn Write>>;

    fn written(&mut self, coverage: &Coverage);
}

pub struct Coverage {
    pub reason: String,
    /// The time before the trigger that the snapshot really covers.
    pub before: Duration,
    /// Whether the memory cap made that less than the window.
    pub capped: bool,
    pub summary: Summary,
}

struct Due {
    reason: String,
    ts: u64,
    deadline: Instant,
}

pub struct Flight<S> {
    catalog: Catalog,
    limits: FlightLimits,
    trigger: Trigger,
    snapshots: S,
    /// Tells the time on the clock that stamps the records.
    now: Box<dyn Fn() -> u64 + Send>,
    encoder: ChunkEncoder,
    chunks: VecDeque<Chunk>,
    held_bytes: usize,
    started: u64,
    /// The latest time of any record that was dropped for lack of room.
    capped_at: u64,
    due: Option<Due>,
}

fn size_in_memory(chunk: &Chunk) -> usize {
    size_of::<Chunk>() + chunk.body.len() + chunk.counts.heap_size()
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl<S: Snapshots> Flight<S> {
    pub fn new(
        catalog: &Catalog,
        limits: FlightLimits,
        trigger: Trigger,
        snapshots: S,
        now: impl Fn() -> u64 + Send + 'static,
    ) -> Self {
        Self {
            catalog: catalog.clone(),
            limits,
            trigger,
            snapshots,
            started: now(),
            now: Box::new(now),
            encoder: ChunkEncoder::counting(catalog),
            chunks: VecDeque::new(),
            held_bytes: 0,
            capped_at: 0,
            due: None,
        }
    }

    /// Sets off a snapshot, unless one is already collecting its tail.
    pub fn trigger_now(&mut self, reason: &str) {
        self.trigger_at((self.now)(), reason.into());
    }

    fn trigger_at(&mut self, ts: u64, reason: String) {
        if self.due.is_none() && self.snapshots.wants_more() {
            let deadline = Instant::now() + self.limits.tail + TAIL_GRACE;
            self.due = Some(Due { reason, ts, deadline });
        }
    }

    fn hold(&mut self, chunk: Chunk) -> io::Result<()> {
        let now = self.due.as_ref().map_or(chunk.header.latest.get(), |due| due.ts);
        self.held_bytes += size_in_memory(&chunk);
        self.chunks.push_back(chunk);
        while let Some(oldest) = self.chunks.front() {
            let latest = oldest.header.latest.get();
            if latest >= now.saturating_sub(nanos(self.limits.window)) {
                if self.held_bytes <= self.limits.max_bytes {
                    break;
                } else if self.due.is_some() && latest >= now {
                    // The tail must not push out the trigger.
                    self.snapshot()?;
                    continue;
                }
                self.capped_at = latest;
            }
            self.held_bytes -= size_in_memory(oldest);
            self.chunks.pop_front();
        }
        Ok(())
    }

    fn seal_and_snapshot(&mut self) -> io::Result<()> {
        if let Some(chunk) = self.encoder.seal()? {
            self.hold(chunk)?;
        }
        self.snapshot()
    }

    fn trim(&self, chunk: &Chunk, from: u64) -> io::Result<Vec<Chunk>> {
        let block =
            ChunkDecoder::default().block(&chunk.header, &chunk.body, self.catalog.events.len());
        let mut block =
            block.ok_or_else(|| io::Error::other("the window holds a malformed record"))?;
        let until = |record: &Record| record.gap_ahead().map_or(record.header.ts, |gap| gap.ts);
        let recent = block.records().filter(|record| until(record) >= from);
        block.records = Vec::from_iter(recent.map(|record| record.bytes)).concat().into();
        let mut encoder = ChunkEncoder::counting(&self.catalog);
        let mut chunks = encoder.push(&block)?;
        chunks.extend(encoder.seal()?);
        Ok(chunks)
    }

    fn snapshot(&mut self) -> io::Result<()> {
        let Some(Due { reason, ts, .. }) = self.due.take() else { return Ok(()) };
        let from = ts.saturating_sub(nanos(self.limits.window));
        let mut file = ChunkFile::create(self.snapshots.create()?, &self.catalog)?;
        let mut counter = StreamCounter::new(self.catalog.events.len());
        let mut append = |chunk: &Chunk| {
            counter.add(&chunk.counts);
            file.append(chunk)
        };
        // The stream waits meanwhile, so only a chunk that straddles the start is decoded.
        for chunk in self.chunks.iter().filter(|chunk| chunk.header.latest.get() >= from) {
            if chunk.header.earliest.get() < from {
                self.trim(chunk, from)?.iter().try_for_each(&mut append)?;
            } else {
                append(chunk)?;
            }
        }
        let summary = counter.summary();
        file.close(&summary)?;
        let before = ts.saturating_sub(from.max(self.started).max(self.capped_at));
        let (before, capped) = (Duration::from_nanos(before), self.capped_at > from);
        self.snapshots.written(&Coverage { reason, before, capped, summary });
        Ok(())
    }
}

impl<S: Snapshots> Sink for Flight<S> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        let mut rest = block.clone();
        while self.snapshots.wants_more() && !rest.records.is_empty() {
            // A tail may end inside the block, and what follows it may hold the next trigger.
            let (mut len, mut tail_is_over) = (0, false);
            for record in rest.records() {
                if let Some(due) = &self.due {
                    tail_is_over =
                        record.header.ts.saturating_sub(due.ts) > nanos(self.limits.tail);
                    if tail_is_over {
                        break;
                    }
                } else if let Some(reason) = (self.trigger)(&record) {
                    self.trigger_at(record.header.ts, reason);
                }
                len += record.bytes.len();
            }
            let after = rest.records.split_off(len);
            for chunk in self.encoder.push(&rest)? {
                self.hold(chunk)?;
            }
            if !tail_is_over {
                break;
            }
            self.seal_and_snapshot()?;
            rest.records = after;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        match self.deadline() {
            Some(deadline) if deadline <= Instant::now() => self.seal_and_snapshot(),
            _ => Ok(()),
        }
    }

    /// A snapshot has counts of its own, so the capture's are not needed.
    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        self.trigger_now("the end of the capture");
        self.seal_and_snapshot()
    }
}

impl<S: Snapshots> Timed for Flight<S> {
    fn deadline(&self) -> Option<Instant> {
        self.due.as_ref().map(|due| due.deadline)
    }
}
