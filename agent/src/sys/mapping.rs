//! Memory that is shared with the kernel.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};

pub struct SharedMemory(MmapRaw);

impl SharedMemory {
    pub fn of(fd: BorrowedFd, len: usize) -> io::Result<Self> {
        MmapOptions::new().len(len).map_raw(&fd).map(Self)
    }

    /// Zeroes that stand in for the kernel's memory.
    #[cfg(test)]
    pub fn anonymous(len: usize) -> Self {
        Self(memmap2::MmapMut::map_anon(len).unwrap().into())
    }

    /// The word at a byte offset.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.0.len() & !7);
        // SAFETY: it is aligned, and inside a mapping that outlives the reference.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }

    #[inline]
    pub fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.0.len());
        // SAFETY: it is inside a mapping that outlives the reference.
        unsafe { AtomicU8::from_ptr(self.0.as_mut_ptr().add(offset)) }
    }

    /// Appends a copy of some bytes that start at a multiple of 8. It loads each word atomically,
    /// so a writer that is at work meanwhile can only make the copy inconsistent.
    pub fn copy_to(&self, range: Range<usize>, out: &mut Vec<u8>) {
        let end = out.len() + range.len();
        out.extend(range.step_by(8).flat_map(|at| self.word(at).load(Relaxed).to_ne_bytes()));
        out.truncate(end);
    }

    /// # Safety
    /// Nothing may write these bytes while the slice lives.
    #[inline]
    pub(super) unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.0.len());
        // SAFETY: it is inside the mapping, and the caller promises the rest.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(range.start), range.len()) }
    }
}
