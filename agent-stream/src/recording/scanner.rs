//! Finds the intact chunks of a file.

use std::io;

use memchr::memmem;

use super::chunk::{ChunkHeader, HEADER_LEN, Marker, SYNC};
use super::input::Input;

const SEARCH_LEN: usize = 64 << 10;

pub struct Scanner {
    pub input: Input,
    /// The marker of the first intact header.
    marker: Option<Marker>,
}

impl Scanner {
    pub fn new(input: Input) -> Self {
        Self { input, marker: None }
    }

    /// Moves to the next intact header that starts before `limit`, and does not consume it.
    pub fn header(&mut self, limit: u64) -> io::Result<Option<ChunkHeader>> {
        while self.input.position() < limit {
            let bytes = self.input.peek(HEADER_LEN)?;
            let len = bytes.len();
            if let Some(header) = ChunkHeader::parse(bytes)
                && *self.marker.get_or_insert(header.marker) == header.marker
            {
                return Ok(Some(header));
            } else if len < HEADER_LEN {
                self.input.skip(len as u64)?;
                break;
            }
            let ahead = &self.input.peek(SEARCH_LEN)?[1..];
            let unmatched = memmem::find(ahead, &SYNC).unwrap_or(ahead.len() - SYNC.len());
            self.input.skip(1 + unmatched as u64)?;
        }
        Ok(None)
    }

    /// The body after the header just found, if it is intact.
    pub fn body(&mut self, header: &ChunkHeader) -> io::Result<Option<&[u8]>> {
        let len = header.body_len.get() as usize;
        let body = &self.input.peek(HEADER_LEN + len)?[HEADER_LEN..];
        // Looking for a marker first keeps a file of nothing but headers from being summed once
        // for each of them.
        let is_intact = body.len() == len
            && memmem::find(body, &header.marker).is_none()
            && header.body_crc == crc32fast::hash(body);
        Ok(is_intact.then_some(body))
    }

    pub fn skip_chunk(&mut self, header: &ChunkHeader) -> io::Result<()> {
        self.input.skip(HEADER_LEN as u64 + u64::from(header.body_len.get()))
    }

    /// Bytes may be missing from a damaged body, so the next chunk may start inside its length.
    pub fn skip_damaged_chunk(&mut self) -> io::Result<()> {
        self.input.skip(HEADER_LEN as u64)
    }
}
