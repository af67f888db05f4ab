//! A record while it is being written, in place in a buffer.

use tripline_common::record::{HEADER_LEN, Header, SECTION_HEADER_LEN, SectionHeader, padded};
use tripline_common::shared::{BATCH_LEN, Buffer, EXCERPT_LEN, WINDOW};

use crate::asm::opaque;
use crate::maps::BUFFERS;
use crate::memory::{get, member, set};

/// Its positions live in the buffer rather than in registers: the verifier then forgets their
/// ranges, and finds that most paths through a program are the same path.
#[derive(Clone, Copy)]
pub struct Draft {
    /// What a global function needs to find this draft again.
    pub index: u32,
    pub buffer: *mut Buffer,
}

impl Draft {
    #[inline(always)]
    pub fn at(index: u32) -> Option<Self> {
        Some(Self { index, buffer: BUFFERS.get_ptr_mut(index)? })
    }

    /// The byte at an offset below `LIMIT`, a power of two.
    #[inline(always)]
    pub fn byte<const LIMIT: usize>(self, offset: usize) -> *mut u8 {
        member!(self.buffer, bytes).cast::<u8>().wrapping_add(opaque(offset) % LIMIT)
    }

    #[inline(always)]
    pub fn start(self) -> usize {
        get(member!(self.buffer, len)) as usize
    }

    #[inline(always)]
    pub fn end(self) -> usize {
        get(member!(self.buffer, end)) as usize
    }

    #[inline(always)]
    pub fn header(self) -> &'static mut Header {
        // SAFETY: a header fits after any offset in a batch, and this writer has the buffer.
        unsafe { &mut *self.byte::<BATCH_LEN>(self.start()).cast() }
    }

    /// Only the low bits of the offset count.
    #[inline(always)]
    pub fn excerpt_word(self, offset: usize) -> u64 {
        get(member!(self.buffer, excerpt)
            .wrapping_byte_add(opaque(offset) & (EXCERPT_LEN - 8))
            .cast())
    }

    /// Has room for `MAX_PIECE` bytes.
    #[inline(always)]
    pub fn payload(self) -> *mut u8 {
        self.byte::<BATCH_LEN>(self.start()).wrapping_add(HEADER_LEN)
    }

    /// Comes before any section.
    #[inline(always)]
    pub fn set_payload_len(self, len: usize) {
        let header = self.header();
        header.payload_len = len as u16;
        header.size = (HEADER_LEN + padded(len)) as u16;
        set(member!(self.buffer, end), (self.start() + HEADER_LEN + padded(len)) as u64);
    }

    /// Starts a section, unless the record is full. Returns room for `MAX_PIECE` bytes.
    #[inline(always)]
    pub fn begin_section(self, kind: u16, index: u16) -> Option<*mut u8> {
        let header = self.room()?;
        // SAFETY: both are inside the buffer.
        unsafe {
            header.cast::<SectionHeader>().write(SectionHeader { kind, index, state: 0, len: 0 });
            member!(self.buffer, section).write_volatile(self.end() as u32);
        }
        self.advance(SECTION_HEADER_LEN);
        Some(header.wrapping_add(SECTION_HEADER_LEN))
    }

    /// Room for `MAX_PIECE` more bytes, unless the record is full.
    #[inline(always)]
    pub fn room(self) -> Option<*mut u8> {
        let end = self.end();
        (end < WINDOW).then(|| self.byte::<WINDOW>(end))
    }

    #[inline(always)]
    pub fn advance(self, len: usize) {
        set(member!(self.buffer, end), (self.end() + len) as u64);
    }

    #[inline(always)]
    pub fn finish_section(self, state: u16) {
        // SAFETY: `begin_section` stored the offset of a header inside the window.
        let (start, header) = unsafe {
            let start = member!(self.buffer, section).read_volatile() as usize;
            (start, &mut *self.byte::<WINDOW>(start).cast::<SectionHeader>())
        };
        let end = self.end();
        header.state = state;
        header.len = (end - start - SECTION_HEADER_LEN) as u16;
        set(member!(self.buffer, end), padded(end) as u64);
        self.header().size = (padded(end) - self.start()) as u16;
    }
}
