//! The table of stack frames in a chunk.

use std::collections::HashMap;
use std::sync::Arc;

use super::wire::{Cursor, put_varint};
use crate::model::stream::Frame;

/// The most frames that one chunk may list.
pub const MAX_FRAMES: usize = 1 << 16;
/// Past this size a table stores frames without their names. A chunk is sealed at a smaller size,
/// so only one stack with megabytes of names gets there, and it must not end the recording.
const MAX_NAMED_LEN: usize = 6 << 20;

const KERNEL: u8 = 1;
const INLINED: u8 = 2;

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
    let Frame { ip, kernel, inlined, symbol, offset, module, file, line } = frame;
    out.push((u8::from(*kernel) * KERNEL) | (u8::from(*inlined) * INLINED));
    put_varint(out, *ip);
    put_varint(out, *offset);
    put_varint(out, line.map_or(0, |line| u64::from(line) + 1));
    for text in [symbol, module, file] {
        let text = text.as_deref().filter(|text| out.len() + text.len() <= MAX_NAMED_LEN);
        put_varint(out, text.map_or(0, |text| text.len() as u64 + 1));
        out.extend_from_slice(text.unwrap_or_default().as_bytes());
    }
}

pub fn read(mut table: Cursor) -> Option<Vec<Arc<Frame>>> {
    let mut frames = Vec::new();
    while let Some(flags) = table.u8() {
        let (ip, offset) = (table.varint()?, table.varint()?);
        let line = table.varint()?.checked_sub(1).map(u32::try_from).transpose().ok()?;
        let mut text = || match table.varint()?.checked_sub(1) {
            Some(len) => Some(Some(str::from_utf8(table.take(len as usize)?).ok()?.to_owned())),
            None => Some(None),
        };
        let (symbol, module, file) = (text()?, text()?, text()?);
        let (kernel, inlined) = (flags & KERNEL != 0, flags & INLINED != 0);
        frames.push(Arc::new(Frame { ip, kernel, inlined, symbol, offset, module, file, line }));
        if frames.len() > MAX_FRAMES {
            return None;
        }
    }
    Some(frames)
}
