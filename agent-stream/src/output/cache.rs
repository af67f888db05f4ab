//! Caches the parts of a line that the previous lines probably had too.

use std::ops::Range;

use jiff::Timestamp;
use tripline_common::record::{COMM_LEN, Header};

use crate::decode::put::{Put, Snippet};
use crate::model::stream::{Block, Frame};

pub const SECOND: u64 = 1_000_000_000;

/// The text of a clock's current second.
#[derive(Default)]
pub struct SecondCache {
    nanoseconds: Range<u64>,
    text: Snippet,
}

impl SecondCache {
    /// Appends what `write` makes of the whole seconds, and returns the nanoseconds left over.
    #[inline(always)]
    pub fn put(&mut self, out: &mut Vec<u8>, time: u64, write: fn(&mut Vec<u8>, u64)) -> u32 {
        if !self.nanoseconds.contains(&time) {
            self.advance(time, write);
        }
        self.text.put(out);
        (time - self.nanoseconds.start) as u32
    }

    #[cold]
    fn advance(&mut self, time: u64, write: fn(&mut Vec<u8>, u64)) {
        let start = time - time % SECOND;
        self.nanoseconds = start..start.saturating_add(SECOND);
        self.text.rewrite(|out| write(out, time / SECOND));
    }
}

pub fn utc(unix_seconds: u64) -> Timestamp {
    Timestamp::from_second(unix_seconds as i64).expect("64 bits of nanoseconds end in 2554")
}

/// The text of the CPU and task of recent records.
pub struct TaskCache(Box<[(Option<TaskKey>, Snippet); 256]>);

type TaskKey = ([u32; 4], [u8; COMM_LEN]);

impl Default for TaskCache {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| Default::default())))
    }
}

impl TaskCache {
    #[inline(always)]
    pub fn put(&mut self, out: &mut Vec<u8>, header: &Header, write: impl FnOnce(&mut Vec<u8>)) {
        let key = Some(([header.tid, header.pid, header.uid, header.cpu], header.comm));
        let slot = header.tid.wrapping_add(header.cpu.wrapping_mul(37)) as u8;
        let (known, text) = &mut self.0[usize::from(slot)];
        if *known != key {
            *known = key;
            text.rewrite(write);
        }
        text.put(out);
    }
}

/// The text of the frames of one block.
#[derive(Default)]
pub struct FrameCache {
    places: Vec<Option<Range<usize>>>,
    text: Vec<u8>,
}

impl FrameCache {
    pub fn reset(&mut self, block: &Block) {
        self.text.clear();
        self.places.clear();
        self.places.resize(block.frames.len(), None);
    }

    /// Appends what `write` makes of a frame, or of a blank one if the block lacks it.
    pub fn put(
        &mut self,
        out: &mut Vec<u8>,
        block: &Block,
        index: usize,
        write: impl FnOnce(&mut Vec<u8>, &Frame),
    ) {
        let Some(place) = self.places.get_mut(index) else { return write(out, &Frame::default()) };
        let place = place.get_or_insert_with(|| {
            let start = self.text.len();
            write(&mut self.text, &block.frames[index]);
            start..self.text.len()
        });
        out.put(&self.text[place.clone()]);
    }
}
