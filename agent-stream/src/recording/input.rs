//! A file or a pipe that can be looked into before it is consumed.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};

/// Reads are small, so that stepping from header to header reads little besides.
const MIN_READ: usize = 4096;

pub trait InputSource: Read + Seek + Send {}

impl<T: Read + Seek + Send> InputSource for T {}

pub struct Input {
    source: Box<dyn InputSource>,
    len: Option<u64>,
    buffer: Vec<u8>,
    /// The unconsumed part of `buffer`.
    start: usize,
    end: usize,
    position: u64,
}

impl Input {
    pub fn new(mut source: impl InputSource + 'static) -> io::Result<Self> {
        let len = match source.seek(SeekFrom::End(0)) {
            Ok(len) => source.rewind().map(|()| Some(len))?,
            Err(error) if error.kind() == ErrorKind::NotSeekable => None,
            Err(error) => return Err(error),
        };
        Ok(Self {
            source: Box::new(source),
            len,
            buffer: Vec::new(),
            start: 0,
            end: 0,
            position: 0,
        })
    }

    /// The file's size, or `None` for a pipe, which cannot seek.
    pub fn size(&self) -> Option<u64> {
        self.len
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next `len` bytes, or fewer at the end.
    #[inline]
    pub fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        if self.end - self.start < len {
            self.fill(len)?;
        }
        Ok(&self.buffer[self.start..self.end.min(self.start + len)])
    }

    fn fill(&mut self, len: usize) -> io::Result<()> {
        // Never move more than was consumed, so that a hostile file cannot make this quadratic.
        if self.start >= self.end - self.start {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let goal = self.start + len + MIN_READ;
        self.buffer.resize(self.buffer.len().max(goal), 0);
        while self.end - self.start < len {
            match self.source.read(&mut self.buffer[self.end..goal]) {
                Ok(0) => break,
                Ok(read) => self.end += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Goes `len` bytes on, or to the end.
    #[inline]
    pub fn skip(&mut self, len: u64) -> io::Result<()> {
        let held = (self.end - self.start) as u64;
        if len <= held {
            self.start += len as usize;
            self.position += len;
        } else if let Some(size) = self.len {
            self.seek(self.position.saturating_add(len).min(size.max(self.position + held)))?;
        } else {
            self.start = self.end;
            let mut unwanted = self.source.by_ref().take(len - held);
            self.position += held + io::copy(&mut unwanted, &mut io::sink())?;
        }
        Ok(())
    }

    pub fn seek(&mut self, position: u64) -> io::Result<()> {
        self.position = self.source.seek(SeekFrom::Start(position))?;
        (self.start, self.end) = (0, 0);
        Ok(())
    }
}
