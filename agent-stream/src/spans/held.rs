//! Keeps a record, with its stack, after its block has been passed on.

use std::sync::Arc;

use tripline_common::record::{HEADER_LEN, Header, SECTION_HEADER_LEN, padded, section, state};
use zerocopy::IntoBytes;

use crate::decode::stack;
use crate::model::record::{Record, RecordWriter, Section};
use crate::model::span::MAX_END_LEN;
use crate::model::stream::{Block, Frame};

/// What a map's entry and a key cost, roughly.
const OVERHEAD: usize = 160;

#[derive(Default)]
pub struct HeldRecord {
    pub header: Header,
    /// The bytes that it takes while it is open.
    pub footprint: usize,
    bytes: Vec<u8>,
    frames: Vec<Arc<Frame>>,
}

impl HeldRecord {
    pub fn take(&mut self, record: &Record, block: &Block, key_len: usize) {
        self.header = record.header;
        self.bytes.clear();
        self.frames.clear();
        let stack = stack::frames(record).into_iter().flatten();
        self.frames.extend(stack.filter_map(|index| block.frames.get(index).cloned()));
        if record.bytes.len() <= MAX_END_LEN {
            self.bytes.extend_from_slice(record.bytes);
        } else {
            rewrite(&mut self.bytes, record, &[]);
        }
        let frames_len = self.frames.capacity() * size_of::<Arc<Frame>>();
        self.footprint = OVERHEAD + key_len + self.bytes.capacity() + frames_len;
    }

    pub fn record(&self) -> Option<Record<'_>> {
        Record::parse(&self.bytes)
    }

    /// The record under this header, with its stack added to the frames of the block that it will
    /// be in.
    pub fn release<'a>(
        &'a self,
        header: Header,
        frames: &mut Vec<Arc<Frame>>,
        scratch: &'a mut Vec<u8>,
    ) -> Option<Record<'a>> {
        let record = self.record()?;
        if self.frames.is_empty() && header == record.header {
            return Some(record);
        }
        let first = frames.len() as u32;
        frames.extend_from_slice(&self.frames);
        scratch.clear();
        let record = Record {
            header: Header {
                size: record.header.size,
                payload_len: record.header.payload_len,
                ..header
            },
            ..record
        };
        rewrite(scratch, &record, &Vec::from_iter(first..frames.len() as u32));
        Record::parse(scratch)
    }
}

/// Copies what sinks read of a record, within `MAX_END_LEN`, with a new stack.
fn rewrite(out: &mut Vec<u8>, record: &Record, stack: &[u32]) {
    let payload = &record.payload()[..record.payload().len().min(MAX_END_LEN / 2)];
    let mut room = MAX_END_LEN - HEADER_LEN - padded(payload.len());
    let mut writer = RecordWriter::new(out, record.header, payload);
    let stack =
        record.section(section::FRAMES, 0).map(|it| Section { data: stack.as_bytes(), ..it });
    let others = record
        .sections()
        .filter(|section| section.kind == section::TEXT || section.kind > section::FRAMES);
    for mut section in stack.into_iter().chain(others) {
        let Some(fits) = room.checked_sub(SECTION_HEADER_LEN) else { break };
        if section.data.len() > fits {
            (section.data, section.state) = (&section.data[..fits], state::CUT);
        }
        room = fits - padded(section.data.len());
        writer.section(section);
    }
}
