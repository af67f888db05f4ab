//! Turns records into columns that compress well.
//!
//! All of a header but its time is a *context*, stored once in a chunk. A payload is stored as its
//! difference from the previous one of the same context, which for one thread repeating one event
//! is a word or two.

use std::hash::{Hash, Hasher};
use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use tripline_common::record::{COMM_LEN, Header, MAX_RECORD_LEN, flag, meta, section};

use super::chunk::{Chunk, Compressor, kind};
use super::frames::{FrameTable, MAX_FRAMES};
use crate::decode::scrub::Scrubber;
use crate::loss::counter::StreamCounter;
use crate::model::catalog::Catalog;
use crate::model::record::{Record, Section, scrub_text};
use crate::model::stream::{Block, Frame};
use crate::wire::{put_varint, zigzag};

pub const COLUMNS: usize = 7;
/// A `u64` says which words changed.
pub const MAX_DELTA_WORDS: usize = 64;
/// The records that are stored besides those of the catalog's events.
pub const STORED_META: [u16; 3] = [meta::GAP, meta::GAP_AHEAD, meta::DEPARTURE];
const STORED_FLAGS: u16 = flag::LATE
    | flag::UNDECIDED
    | flag::KERNEL_MODE
    | flag::UNPAIRED
    | flag::HARDIRQ
    | flag::SOFTIRQ
    | flag::OUTSIDE
    | flag::REJECTED
    | flag::IN_PROGRESS;
/// A chunk is sealed once its records and frames would take this much in memory.
pub const FULL_LEN: usize = 2 << 20;
const PARENT_LEN: usize = 4 + COMM_LEN;

/// The first 40 bytes of a stored context.
#[derive(Clone, Copy, Eq)]
struct ContextKey([u64; 5]);

/// The derived comparison calls `memcmp`, which costs a third of the encoding.
impl PartialEq for ContextKey {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
    }
}

impl Hash for ContextKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.iter().for_each(|&word| hasher.write_u64(word));
    }
}

#[derive(Clone, Copy)]
struct EncodedContext {
    number: u32,
    /// Where its previous payload is in [`ChunkEncoder::words`].
    first_word: u32,
    words: u32,
}

#[derive(Default)]
struct Columns {
    contexts: Vec<u8>,
    numbers: Vec<u8>,
    time_low: Vec<u8>,
    time_high: Vec<u8>,
    deltas: Vec<u8>,
    bytes: Vec<u8>,
}

/// What is known of the chunk being filled.
#[derive(Default)]
struct ChunkProgress {
    records: u32,
    decoded_len: usize,
    earliest: Option<u64>,
    latest: u64,
    previous_ts: u64,
    previous: Option<(ContextKey, EncodedContext)>,
}

pub struct ChunkEncoder {
    scrubbers: Vec<Scrubber>,
    compressor: Compressor,
    columns: Columns,
    frames: FrameTable,
    contexts: HashMap<ContextKey, EncodedContext>,
    words: Vec<u64>,
    scratch: Vec<u8>,
    wall_offset: i64,
    progress: ChunkProgress,
    counter: Option<StreamCounter>,
}

impl ChunkEncoder {
    pub fn new(catalog: &Catalog) -> Self {
        Self {
            scrubbers: catalog.events.iter().map(Scrubber::new).collect(),
            compressor: Compressor::new(),
            columns: Columns::default(),
            frames: FrameTable::default(),
            contexts: HashMap::default(),
            words: Vec::new(),
            scratch: Vec::new(),
            wall_offset: 0,
            progress: ChunkProgress::default(),
            counter: None,
        }
    }

    /// An encoder whose chunks come with their event counts.
    pub fn counting(catalog: &Catalog) -> Self {
        Self { counter: Some(StreamCounter::new(catalog.events.len())), ..Self::new(catalog) }
    }

    pub fn is_empty(&self) -> bool {
        self.progress.records == 0
    }

    /// Adds a block's records, and returns the chunks that they filled.
    pub fn push(&mut self, block: &Block) -> io::Result<Vec<Chunk>> {
        let mut full = Vec::new();
        if block.wall_offset != self.wall_offset {
            full.extend(self.seal()?);
            self.wall_offset = block.wall_offset;
        }
        self.frames.start_block(&block.frames);
        let is_kept = |event| event < meta::FIRST || STORED_META.contains(&event);
        for record in block.records().filter(|record| is_kept(record.header.event)) {
            self.record(&record, &block.frames);
            if let Some(counter) = &mut self.counter {
                counter.pass(&record);
            }
            if self.progress.decoded_len + self.frames.bytes.len() >= FULL_LEN
                || self.frames.len() + MAX_RECORD_LEN / 4 > MAX_FRAMES
            {
                full.extend(self.seal()?);
            }
        }
        Ok(full)
    }

    /// Encodes the blocks, and seals the last chunk too.
    pub fn encode_all(&mut self, blocks: &[Block]) -> io::Result<Vec<Chunk>> {
        let mut chunks = Vec::new();
        for block in blocks {
            chunks.extend(self.push(block)?);
        }
        chunks.extend(self.seal()?);
        Ok(chunks)
    }

    /// Ends the chunk being filled, unless it is empty.
    pub fn seal(&mut self) -> io::Result<Option<Chunk>> {
        let ChunkProgress { records, earliest: Some(earliest), latest, .. } =
            std::mem::take(&mut self.progress)
        else {
            return Ok(None);
        };
        let Columns { contexts, numbers, time_low, time_high, deltas, bytes } = &mut self.columns;
        let columns: [_; COLUMNS] =
            [contexts, numbers, time_low, time_high, deltas, bytes, &mut self.frames.bytes];
        let mut lengths = Vec::new();
        columns.iter().for_each(|column| put_varint(&mut lengths, column.len() as u64));
        let mut parts = vec![&lengths[..]];
        parts.extend(columns.iter().map(|column| &column[..]));
        let chunk = self.compressor.chunk(kind::RECORDS, &parts);

        columns.into_iter().for_each(Vec::clear);
        self.frames.clear();
        self.contexts.clear();
        self.words.clear();

        let mut chunk = chunk?;
        chunk.counts = self.counter.as_mut().map(StreamCounter::take).unwrap_or_default();
        chunk.header.records = records.into();
        chunk.header.earliest = earliest.into();
        chunk.header.latest = latest.into();
        chunk.header.wall_offset = self.wall_offset.into();
        Ok(Some(chunk))
    }

    #[inline]
    fn record(&mut self, record: &Record, frames: &[Arc<Frame>]) {
        let ts = record.header.ts;
        let gap = record.gap().or_else(|| record.gap_ahead());
        let (from, until) = gap.map_or((ts, ts), |gap| (gap.from.min(ts), gap.ts.max(ts)));
        let progress = &mut self.progress;
        let elapsed = ts.wrapping_sub(std::mem::replace(&mut progress.previous_ts, ts));
        progress.records += 1;
        progress.decoded_len += record.bytes.len();
        progress.earliest = Some(progress.earliest.map_or(from, |earliest| earliest.min(from)));
        progress.latest = progress.latest.max(until);
        self.columns.time_low.push(elapsed as u8);
        put_varint(&mut self.columns.time_high, elapsed >> 8);

        let mut sections = 0;
        for section in record.sections().filter(is_stored) {
            self.section(section, frames);
            sections += 1;
        }
        let context = self.context(&record.header, sections);
        put_varint(&mut self.columns.numbers, context.number.into());
        self.payload(record, context);
    }

    #[inline]
    fn context(&mut self, header: &Header, sections: u16) -> EncodedContext {
        let key = key(header, sections);
        if let Some((previous, context)) = &self.progress.previous
            && *previous == key
        {
            return *context;
        }
        let number = self.contexts.len() as u32;
        let context = *self.contexts.entry(key).or_insert_with(|| {
            let len = usize::from(header.payload_len);
            let fixed =
                self.scrubbers.get(meta::catalog_index(header.event)).and_then(Scrubber::fixed_len);
            let words = fixed.map_or(len, |fixed| fixed.min(len)).div_ceil(8).min(MAX_DELTA_WORDS);
            self.columns.contexts.extend(key.0.iter().flat_map(|word| word.to_le_bytes()));
            self.columns.contexts.push(words as u8);
            let first_word = self.words.len();
            self.words.resize(first_word + words, 0);
            EncodedContext { number, first_word: first_word as u32, words: words as u32 }
        });
        self.progress.previous = Some((key, context));
        context
    }

    #[inline]
    fn payload(&mut self, record: &Record, context: EncodedContext) {
        let payload = match self.scrubbers.get(meta::catalog_index(record.header.event)) {
            Some(scrubber) => scrubber.scrub(record.payload(), &mut self.scratch),
            None => record.payload(),
        };
        let previous = &mut self.words[context.first_word as usize..][..context.words as usize];
        let (fixed, rest) = payload.split_at(payload.len().min(previous.len() * 8));
        let (whole, partial) = fixed.as_chunks();
        let last = partial.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        let word = |index: usize| whole.get(index).map_or(last, |&word| u64::from_le_bytes(word));

        // A mask of the words that changed comes first, and then the difference of each.
        let mut changed = 0;
        for (index, &previous) in previous.iter().enumerate() {
            changed |= u64::from(word(index) != previous) << index;
        }
        put_varint(&mut self.columns.deltas, changed);
        while changed != 0 {
            let index = changed.trailing_zeros() as usize;
            changed &= changed - 1;
            let before = std::mem::replace(&mut previous[index], word(index));
            put_varint(&mut self.columns.deltas, zigzag(word(index).wrapping_sub(before)));
        }
        if !rest.is_empty() {
            self.columns.bytes.extend_from_slice(rest);
        }
    }

    fn section(&mut self, Section { kind, index, state, data }: Section, frames: &[Arc<Frame>]) {
        let out = &mut self.columns.bytes;
        out.extend([kind, index, state, data.len() as u16].map(u16::to_le_bytes).as_flattened());
        let start = out.len();
        out.extend_from_slice(data);
        let data = &mut out[start..];
        match kind {
            section::FRAMES => {
                for index in data.as_chunks_mut().0 {
                    let number = self.frames.number(frames, u32::from_le_bytes(*index) as usize);
                    *index = number.to_le_bytes();
                }
            }
            section::PARENTS => {
                for parent in data.chunks_mut(PARENT_LEN) {
                    scrub_text(parent.get_mut(4..).unwrap_or_default());
                }
            }
            _ => {}
        }
    }
}

/// The kernel's raw sections have been turned into others by now, and hold the task's memory.
fn is_stored(section: &Section) -> bool {
    matches!(section.kind, section::TEXT | section::FRAMES..)
}

#[inline]
fn key(header: &Header, sections: u16) -> ContextKey {
    let &Header { ts: _, size: _, payload_len, event, flags, tid, pid, uid, cpu, comm } = header;
    let flags = flags & STORED_FLAGS;
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let halves = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
    // The lowest set bit of `nuls` is the top bit of the name's first zero byte.
    const ONES: u128 = u128::MAX / 0xff;
    let comm = u128::from_le_bytes(comm);
    let nuls = comm.wrapping_sub(ONES) & !comm & (ONES << 7);
    let comm = comm & (nuls ^ nuls.wrapping_sub(1));
    ContextKey([
        pair(halves(event, flags), halves(payload_len, sections)),
        pair(tid, pid),
        pair(uid, cpu),
        comm as u64,
        (comm >> 64) as u64,
    ])
}
