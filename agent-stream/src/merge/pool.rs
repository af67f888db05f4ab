//! Chunks of memory that are handed out in pieces, and reused once every piece is dropped.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

pub const CHUNK_LEN: usize = 128 << 10;

#[derive(Default)]
pub struct ChunkPool {
    current: BytesMut,
    /// The full chunks, oldest first, which is nearly the order in which they come free.
    retired: VecDeque<BytesMut>,
    chunks: usize,
}

impl ChunkPool {
    pub fn allocated(&self) -> usize {
        self.chunks * CHUNK_LEN
    }

    #[inline]
    pub fn current(&mut self) -> &mut BytesMut {
        &mut self.current
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.current.capacity() - self.current.len()
    }

    /// What was written since the last call.
    pub fn take(&mut self) -> Bytes {
        self.current.split().freeze()
    }

    /// Makes room for a new piece of up to [`CHUNK_LEN`] bytes, and says whether the pool grew.
    pub fn make_room(&mut self, len: usize) -> bool {
        if self.room() >= len {
            return false;
        }
        if self.chunks > 0 {
            self.retired.push_back(std::mem::take(&mut self.current));
        }
        let free = self.retired.iter_mut().position(|chunk| chunk.try_reclaim(CHUNK_LEN));
        let reused = free.and_then(|index| self.retired.remove(index));
        let grew = reused.is_none();
        self.chunks += usize::from(grew);
        self.current = reused.unwrap_or_else(|| BytesMut::with_capacity(CHUNK_LEN));
        grew
    }
}
