//! A record kept beyond its block.

use std::sync::Arc;

use tripline_common::record::{HEADER_LEN, SECTION_HEADER_LEN, padded, section, state};
use zerocopy::IntoBytes;

use crate::decode::context;
use crate::model::record::{Record, RecordWriter, Section};
use crate::model::span::MAX_END_LEN;
use crate::model::stream::{Block, Frame};

/// What a map's entry and a key cost, roughly.
const OVERHEAD: usize = 160;

#[derive(Default)]
pub struct Held {
    pub ts: u64,
    bytes: Vec<u8>,
    frames: Vec<Arc<Frame>>,
}

impl Held {
    pub fn take(&mut self, record: &Record, block: &Block) {
        self.ts = record.header.ts;
        self.bytes.clear();
        self.frames.clear();
        let stack = context::frames(record).into_iter().flatten();
        self.frames.extend(stack.filter_map(|index| block.frames.get(index).cloned()));
        if record.bytes.len() <= MAX_END_LEN {
            self.bytes.extend_from_slice(record.bytes);
        } else {
            rewrite(&mut self.bytes, record, &[]);
        }
    }

    pub fn footprint(&self) -> usize {
        OVERHEAD + self.bytes.capacity() + self.frames.capacity() * size_of::<Arc<Frame>>()
    }

    /// The record, with its stack added to the frames of the block that it will be in.
    pub fn release<'a>(
        &'a self,
        frames: &mut Vec<Arc<Frame>>,
        scratch: &'a mut Vec<u8>,
    ) -> Option<Record<'a>> {
        let record = Record::parse(&self.bytes)?;
        if self.frames.is_empty() {
            return Some(record);
        }
        let first = frames.len() as u32;
        frames.extend_from_slice(&self.frames);
        scratch.clear();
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
    let others =
        record.sections().filter(|it| it.kind == section::TEXT || it.kind > section::FRAMES);
    for mut section in stack.into_iter().chain(others) {
        let Some(fits) = room.checked_sub(SECTION_HEADER_LEN) else { break };
        if section.data.len() > fits {
            (section.data, section.state) = (&section.data[..fits], state::CUT);
        }
        room = fits - padded(section.data.len());
        writer.section(section);
    }
}
