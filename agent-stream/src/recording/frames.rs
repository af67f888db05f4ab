//! The table of stack frames in a chunk.

use std::collections::HashMap;
use std::sync::Arc;

use crate::model::stream::Frame;
use crate::wire::{ByteCursor, put_varint};

/// The most frames that one chunk may list.
pub const MAX_FRAMES: usize = 1 << 16;
/// Past this size a table stores frames without their names. A chunk is sealed at a smaller size,
/// so only one stack with megabytes of names gets there, and it must not end the recording.
const MAX_NAMED_LEN: usize = 6 << 20;

#[derive(Default)]
pub struct FrameTable {
    pub bytes: Vec<u8>,
    numbers: HashMap<Arc<Frame>, u32>,
    /// For each frame of the current block, its number here once it has one.
    of_block: Vec<Option<u32>>,
}

impl FrameTable {
    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.numbers.clear();
        self.of_block.fill(None);
    }

    pub fn start_block(&mut self, frames: &[Arc<Frame>]) {
        self.of_block.clear();
        self.of_block.resize(frames.len(), None);
    }

    /// The number in this table of the current block's frame `index`.
    #[inline]
    pub fn number(&mut self, frames: &[Arc<Frame>], index: usize) -> u32 {
        *self.of_block[index].get_or_insert_with(|| {
            let next = self.numbers.len() as u32;
            *self.numbers.entry(frames[index].clone()).or_insert_with(|| {
                write(&frames[index], &mut self.bytes);
                next
            })
        })
    }
}

fn write(frame: &Frame, out: &mut Vec<u8>) {
    let Frame {
        ip,
        kernel,
        inlined,
        symbol,
        offset,
        module,
        file,
        line,
        file_offset,
        build_id,
        symbol_size,
    } = frame;
    let flags = [*kernel, *inlined, line.is_some(), file_offset.is_some()];
    out.push(flags.iter().rfold(0, |bits, &flag| bits << 1 | u8::from(flag)));
    let optional = [line.map(u64::from), *file_offset].into_iter().flatten();
    for number in [*ip, *offset, u64::from(*symbol_size)].into_iter().chain(optional) {
        put_varint(out, number);
    }
    let texts = [symbol, module, file].map(|text| text.as_deref().map(str::as_bytes));
    for text in texts.into_iter().chain([Some(&build_id[..])]) {
        let text = text.filter(|text| out.len() + text.len() <= MAX_NAMED_LEN);
        put_varint(out, text.map_or(0, |text| text.len() as u64 + 1));
        out.extend_from_slice(text.unwrap_or_default());
    }
}

pub fn read(mut table: ByteCursor) -> Option<Vec<Arc<Frame>>> {
    let mut frames = Vec::new();
    while !table.0.is_empty() && frames.len() < MAX_FRAMES {
        frames.push(Arc::new(read_frame(&mut table)?));
    }
    table.0.is_empty().then_some(frames)
}

fn read_frame(table: &mut ByteCursor) -> Option<Frame> {
    let flags = table.u8()?;
    let [kernel, inlined, has_line, has_file_offset] =
        [0, 1, 2, 3].map(|bit| flags >> bit & 1 == 1);
    let (ip, offset) = (table.varint()?, table.varint()?);
    let symbol_size = table.varint()?.try_into().ok()?;
    let line = if has_line { Some(table.varint()?.try_into().ok()?) } else { None };
    let file_offset = if has_file_offset { Some(table.varint()?) } else { None };
    let mut bytes = || match table.varint()?.checked_sub(1) {
        Some(len) => Some(Some(table.take(len as usize)?.to_vec())),
        None => Some(None),
    };
    let mut text = || bytes()?.map(String::from_utf8).transpose().ok();
    let (symbol, module, file) = (text()?, text()?, text()?);
    let build_id = bytes()?.unwrap_or_default();
    Some(Frame {
        ip,
        kernel,
        inlined,
        symbol,
        offset,
        module,
        file,
        line,
        file_offset,
        build_id,
        symbol_size,
    })
}
