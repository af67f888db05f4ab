//! Turns a chunk back into a block. A checksum does not make a file trustworthy, so every number
//! that a sink will use as an index is checked here.

use std::mem::offset_of;

use tripline_common::record::{
    HEADER_LEN, Header, SECTION_HEADER_LEN, SectionHeader, meta, padded, section,
};
use zerocopy::IntoBytes;

use super::chunk::MAX_LEN;
use super::encode::{COLUMNS, MAX_DELTA_WORDS, STORED_META};
use super::{chunk, frames};
use crate::model::record::Record;
use crate::model::stream::Block;
use crate::wire::{ByteCursor, unzigzag};

#[derive(Default)]
pub struct ChunkDecoder {
    decompressor: zstd::bulk::Decompressor<'static>,
    content: Vec<u8>,
    /// The length of the previous block, as a guess at the next.
    block_len: usize,
}

impl ChunkDecoder {
    pub fn content(&mut self, header: &chunk::ChunkHeader, body: &[u8]) -> Option<&[u8]> {
        let len = header.content_len.get() as usize;
        self.content.clear();
        self.content.reserve_exact(len);
        let found = self.decompressor.decompress_to_buffer(body, &mut self.content).ok()?;
        (found == len).then_some(&self.content)
    }

    /// `events` is the size of the catalog.
    pub fn block(
        &mut self,
        header: &chunk::ChunkHeader,
        body: &[u8],
        events: usize,
    ) -> Option<Block> {
        let mut out = Vec::with_capacity(self.block_len);
        let mut content = ByteCursor(self.content(header, body)?);
        let lengths = [(); COLUMNS].map(|()| content.varint());
        let columns = lengths.map(|len| content.take(len? as usize).map(ByteCursor));
        let [mut table, mut numbers, mut time_low, mut time_high, mut deltas, mut bytes, frames] =
            columns.iter().all(Option::is_some).then(|| columns.map(Option::unwrap))?;
        let frames = frames::read(frames)?;

        let (mut contexts, mut ts) = (Vec::<DecodedContext>::new(), 0u64);
        for _ in 0..header.records.get() {
            let start = out.len();
            let number = numbers.varint()? as usize;
            if number == contexts.len() {
                contexts.push(DecodedContext::first_use(&mut table, &mut out, events)?);
            } else {
                let context = contexts.get_mut(number)?;
                out.extend_from_within(context.previous..context.previous + context.fixed_len);
                context.previous = start;
            }
            let context = &contexts[number];
            ts = ts.wrapping_add(time_high.varint()? << 8 | u64::from(time_low.u8()?));
            out[start + offset_of!(Header, ts)..][..8].copy_from_slice(ts.as_bytes());
            apply(&mut deltas, &mut out[start + HEADER_LEN..])?;
            if context.sections > 0 || context.rest_len > 0 {
                context.append_variable_part(&mut bytes, &mut out, frames.len())?;
            }
            let is_sound = |record: Record| {
                record.gap().or(record.gap_ahead()).is_some_and(|gap| events > gap.event.into())
            };
            if out.len() > MAX_LEN || context.is_gap && !is_sound(Record::parse(&out[start..])?) {
                return None;
            }
        }
        self.block_len = out.len();
        Some(Block { records: out.into(), wall_offset: header.wall_offset.get(), frames })
    }
}

struct DecodedContext {
    /// Where its latest record starts in the output, which is the template for the next.
    previous: usize,
    /// The length of the header and of the words that are stored as differences.
    fixed_len: usize,
    rest_len: usize,
    sections: u16,
    is_gap: bool,
}

impl DecodedContext {
    /// Reads a context, and appends a record of it that is otherwise zero.
    fn first_use(table: &mut ByteCursor, out: &mut Vec<u8>, events: usize) -> Option<Self> {
        let (event, flags) = (table.u16()?, table.u16()?);
        let (payload_len, sections) = (table.u16()?, table.u16()?);
        let (tid, pid, uid, cpu) = (table.u32()?, table.u32()?, table.u32()?, table.u32()?);
        let (comm, words) = (table.array()?, usize::from(table.u8()?));
        let is_known = meta::catalog_index(event) < events || STORED_META.contains(&event);
        if !is_known || words > MAX_DELTA_WORDS || words * 8 > padded(payload_len.into()) {
            return None;
        }
        let (previous, fixed_len) = (out.len(), HEADER_LEN + words * 8);
        let size = fixed_len as u16;
        let header = Header { ts: 0, size, payload_len, event, flags, tid, pid, uid, cpu, comm };
        out.extend_from_slice(header.as_bytes());
        out.resize(previous + fixed_len, 0);
        let rest_len = usize::from(payload_len).saturating_sub(words * 8);
        Some(Self {
            previous,
            fixed_len,
            rest_len,
            sections,
            is_gap: matches!(event, meta::GAP | meta::GAP_AHEAD),
        })
    }

    /// The column holds the sections and then the rest of the payload.
    fn append_variable_part(
        &self,
        column: &mut ByteCursor,
        out: &mut Vec<u8>,
        frames: usize,
    ) -> Option<()> {
        let rest_start = out.len();
        out.resize(rest_start + padded(self.rest_len), 0);
        for _ in 0..self.sections {
            let (kind, index) = (column.u16()?, column.u16()?);
            let (state, len) = (column.u16()?, column.u16()?);
            let data = column.take(len.into())?;
            let is_frame = |&number| (u32::from_le_bytes(number) as usize) < frames;
            if kind == section::FRAMES && !data.as_chunks().0.iter().all(is_frame) {
                return None;
            }
            let end = out.len() + SECTION_HEADER_LEN + padded(data.len());
            out.extend_from_slice(SectionHeader { kind, index, state, len }.as_bytes());
            out.extend_from_slice(data);
            out.resize(end, 0);
        }
        out[rest_start..][..self.rest_len].copy_from_slice(column.take(self.rest_len)?);
        let size = u16::try_from(out.len() - self.previous).ok()?;
        out[self.previous + offset_of!(Header, size)..][..2].copy_from_slice(size.as_bytes());
        Some(())
    }
}

#[inline]
fn apply(deltas: &mut ByteCursor, payload: &mut [u8]) -> Option<()> {
    let words = payload.as_chunks_mut().0;
    let mut changed = deltas.varint()?;
    while changed != 0 {
        let word = words.get_mut(changed.trailing_zeros() as usize)?;
        changed &= changed - 1;
        *word = u64::from_le_bytes(*word).wrapping_add(unzigzag(deltas.varint()?)).to_le_bytes();
    }
    Some(())
}
