//! A record while it is being written, in place in a buffer.

use tripline_common::record::{HEADER_LEN, Header, SECTION_HEADER_LEN, SectionHeader, padded};
use tripline_common::shared::{BATCH_LEN, Buffer, EXCERPT_LEN, WINDOW};

use crate::asm::opaque;
use crate::map_ptr::{MapLookup, MapPtr, get, member, set};
use crate::maps::BUFFERS;

/// A record in a buffer that this writer has claimed.
///
/// Its positions live in the buffer rather than in registers: the verifier then forgets their
/// ranges, and finds that most paths through a program are the same path.
#[derive(Clone, Copy)]
pub struct Draft {
    /// What a global function needs to find this draft again.
    pub index: u32,
    pub buffer: MapPtr<Buffer>,
}

impl Draft {
    #[inline(always)]
    pub fn at(index: u32) -> Option<Self> {
        Some(Self { index, buffer: BUFFERS.at(index)? })
    }

    /// The byte at an offset below `LIMIT`, a power of two.
    #[inline(always)]
    pub fn byte<const LIMIT: usize>(self, offset: usize) -> MapPtr<u8> {
        member!(self.buffer, bytes).cast::<u8>().offset(opaque(offset) % LIMIT)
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
    pub fn header(self) -> MapPtr<Header> {
        self.byte::<BATCH_LEN>(self.start()).cast()
    }

    #[inline(always)]
    pub fn flags(self) -> u16 {
        member!(self.header(), flags).read()
    }

    #[inline(always)]
    pub fn add_flags(self, bits: u16) {
        let flags = member!(self.header(), flags);
        flags.write(flags.read() | bits);
    }

    /// A word of the buffer's excerpt. Only the low bits of the offset count.
    #[inline(always)]
    pub fn excerpt_word(self, offset: usize) -> u64 {
        get(member!(self.buffer, excerpt).byte_offset(opaque(offset) & (EXCERPT_LEN - 8)).cast())
    }

    /// The start of the payload, which has room for `MAX_PIECE` bytes.
    #[inline(always)]
    pub fn payload(self) -> MapPtr<u8> {
        self.byte::<BATCH_LEN>(self.start()).offset(HEADER_LEN)
    }

    /// Ends the payload. This must come before any section.
    #[inline(always)]
    pub fn set_payload_len(self, len: usize) {
        let header = self.header();
        member!(header, payload_len).write(len as u16);
        member!(header, size).write((HEADER_LEN + padded(len)) as u16);
        set(member!(self.buffer, end), (self.start() + HEADER_LEN + padded(len)) as u64);
    }

    /// Starts a section, unless the record is full. Returns room for `MAX_PIECE` bytes.
    #[inline(always)]
    pub fn begin_section(self, kind: u16, index: u16) -> Option<MapPtr<u8>> {
        let header = self.room()?;
        header.cast().write(SectionHeader { kind, index, state: 0, len: 0 });
        set(member!(self.buffer, section), self.end() as u32);
        self.advance(SECTION_HEADER_LEN);
        Some(header.offset(SECTION_HEADER_LEN))
    }

    /// Room for `MAX_PIECE` more bytes, unless the record is full.
    #[inline(always)]
    pub fn room(self) -> Option<MapPtr<u8>> {
        let end = self.end();
        (end < WINDOW).then(|| self.byte::<WINDOW>(end))
    }

    #[inline(always)]
    pub fn advance(self, len: usize) {
        set(member!(self.buffer, end), (self.end() + len) as u64);
    }

    #[inline(always)]
    pub fn finish_section(self, state: u16) {
        let start = get(member!(self.buffer, section)) as usize;
        let header = self.byte::<WINDOW>(start).cast::<SectionHeader>();
        let end = self.end();
        member!(header, state).write(state);
        member!(header, len).write((end - start - SECTION_HEADER_LEN) as u16);
        set(member!(self.buffer, end), padded(end) as u64);
        let size = (padded(end) - self.start()) as u16;
        member!(self.header(), size).write(size);
    }
}
