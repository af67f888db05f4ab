//! What the line formats share: a buffer, and the dispatch on a record's kind.

use std::io::{self, Write};

use crate::model::books::{Gap, Summary};
use crate::model::record::Record;
use crate::model::span::Span;
use crate::model::stream::{Block, Sink};

/// Large enough to make system calls rare, and small enough to stay in a core's cache.
const WRITE_SIZE: usize = 256 << 10;

/// Appends whole lines.
pub trait Layout: Send {
    fn opening(&mut self, out: &mut Vec<u8>);
    /// Comes before the block's records.
    fn block(&mut self, out: &mut Vec<u8>, block: &Block);
    fn event(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block);
    fn span(&mut self, out: &mut Vec<u8>, record: &Record, span: &Span, block: &Block);
    fn gap(&mut self, out: &mut Vec<u8>, gap: &Gap);
    fn closing(&mut self, out: &mut Vec<u8>, summary: &Summary);
}

pub struct Lines<L, W> {
    layout: L,
    buffer: Vec<u8>,
    out: W,
}

impl<L: Layout, W: Write + Send> Lines<L, W> {
    pub fn new(layout: L, out: W) -> io::Result<Self> {
        let mut lines = Self { layout, buffer: Vec::with_capacity(2 * WRITE_SIZE), out };
        lines.layout.opening(&mut lines.buffer);
        lines.flush()?;
        Ok(lines)
    }

    fn drain(&mut self) -> io::Result<()> {
        let written = self.out.write_all(&self.buffer);
        self.buffer.clear();
        written
    }
}

impl<L: Layout, W: Write + Send> Sink for Lines<L, W> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.layout.block(&mut self.buffer, block);
        for record in block.records() {
            if !record.is_meta() {
                self.layout.event(&mut self.buffer, &record, block);
            } else if let Some(span) = record.span() {
                self.layout.span(&mut self.buffer, &record, &span, block);
            } else if let Some(gap) = record.gap() {
                self.layout.gap(&mut self.buffer, &gap);
            }
            if self.buffer.len() >= WRITE_SIZE {
                self.drain()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.drain()?;
        self.out.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.layout.closing(&mut self.buffer, summary);
        self.flush()
    }
}
