//! What the formats that write each record share: a buffer, dispatch by kind, and a worker pool.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use crate::loss::{Gap, Summary};
use crate::model::record::{Record, Records};
use crate::model::span::{Span, Unfinished};
use crate::model::stream::{Block, Sink};
use crate::worker_pool::WorkerPool;

/// Writes of this size make system calls rare, and stay in a core's cache.
const WRITE_SIZE: usize = 256 << 10;
/// One job lays out this many bytes of records.
const PIECE_LEN: usize = 256 << 10;
/// Deep stacks with long names can swell a piece a thousandfold. Past this, its job stops.
const MAX_PIECE_TEXT: usize = 4 << 20;

/// A format that writes each record as it comes. Each method appends whole lines or messages.
pub trait RecordLayout: Send + Sized + 'static {
    /// Makes a copy for a worker. Set it only if no line depends on those before it.
    const FOR_WORKER: Option<fn(&Self) -> Self> = None;

    fn opening(&mut self, out: &mut Vec<u8>);
    /// Writes what comes before the block's first line.
    fn heading(&mut self, _: &mut Vec<u8>, _: &Block) {}
    /// Prepares for a run of the block's records.
    fn block(&mut self, _: &Block) {}
    fn event(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block);
    fn span(&mut self, out: &mut Vec<u8>, record: &Record, span: &Span, block: &Block);
    fn unfinished(&mut self, out: &mut Vec<u8>, record: &Record, span: &Unfinished, block: &Block);
    fn gap(&mut self, out: &mut Vec<u8>, gap: &Gap);
    fn closing(&mut self, out: &mut Vec<u8>, summary: &Summary);

    /// Appends any record, or nothing for a kind that outputs do not show.
    #[inline(always)]
    fn record(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block) {
        if !record.is_meta() {
            self.event(out, record, block);
        } else if let Some(span) = record.span() {
            self.span(out, record, &span, block);
        } else if let Some(span) = record.unfinished() {
            self.unfinished(out, record, &span, block);
        } else if let Some(gap) = record.gap() {
            self.gap(out, &gap);
        }
    }
}

struct TextBuffer<L> {
    layout: L,
    text: Vec<u8>,
}

impl<L: RecordLayout> TextBuffer<L> {
    /// Takes records off the front of `left`, until the text is `limit` bytes long.
    fn fill(&mut self, block: &Block, left: &mut Range<usize>, limit: usize) {
        let Self { layout, text } = self;
        for record in Records::new(&block.records[left.clone()]) {
            layout.record(text, &record, block);
            left.start += record.bytes.len();
            if text.len() >= limit {
                return;
            }
        }
        left.start = left.end;
    }

    /// Writes each time that the text is long enough, and keeps what is left over.
    fn put(
        &mut self,
        out: &mut impl Write,
        block: &Block,
        mut left: Range<usize>,
    ) -> io::Result<()> {
        while !left.is_empty() {
            self.fill(block, &mut left, WRITE_SIZE);
            if self.text.len() >= WRITE_SIZE {
                self.drain(out)?;
            }
        }
        Ok(())
    }

    fn drain(&mut self, out: &mut impl Write) -> io::Result<()> {
        let written = out.write_all(&self.text);
        self.text.clear();
        written
    }
}

pub struct LayoutSink<L, W> {
    page: TextBuffer<L>,
    /// A buffer comes back with its block, and with the records that it had no room for.
    workers: WorkerPool<(TextBuffer<L>, Arc<Block>, Range<usize>)>,
    spare: Vec<TextBuffer<L>>,
    out: W,
}

impl<L: RecordLayout, W: Write + Send> LayoutSink<L, W> {
    pub fn new(layout: L, out: W) -> io::Result<Self> {
        let mut page = TextBuffer { layout, text: Vec::with_capacity(2 * WRITE_SIZE) };
        page.layout.opening(&mut page.text);
        let mut lines = Self { page, workers: WorkerPool::default(), spare: Vec::new(), out };
        lines.flush()?;
        Ok(lines)
    }

    fn start_job(
        &mut self,
        for_worker: fn(&L) -> L,
        block: Arc<Block>,
        mut piece: Range<usize>,
    ) -> io::Result<()> {
        if self.workers.is_full() {
            self.write_oldest()?;
        }
        let new = || TextBuffer { layout: for_worker(&self.page.layout), text: Vec::new() };
        let mut page = self.spare.pop().unwrap_or_else(new);
        self.workers.start(move || {
            page.layout.block(&block);
            page.fill(&block, &mut piece, MAX_PIECE_TEXT);
            (page, block, piece)
        });
        Ok(())
    }

    /// Writes the oldest job's text, and returns whether there was a job.
    fn write_oldest(&mut self) -> io::Result<bool> {
        let Some((mut page, block, left)) = self.workers.join_oldest() else { return Ok(false) };
        page.put(&mut self.out, &block, left)?;
        page.drain(&mut self.out)?;
        self.spare.push(page);
        Ok(true)
    }
}

impl<L: RecordLayout, W: Write + Send> Sink for LayoutSink<L, W> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.page.layout.heading(&mut self.page.text, block);
        let Some(for_worker) =
            L::FOR_WORKER.filter(|_| self.workers.is_needed(block.records.len()))
        else {
            self.page.layout.block(block);
            return self.page.put(&mut self.out, block, 0..block.records.len());
        };
        self.page.drain(&mut self.out)?;
        let (shared, mut piece) = (Arc::new(block.clone()), 0..0);
        for record in block.records() {
            if piece.len() >= PIECE_LEN {
                self.start_job(for_worker, shared.clone(), piece.clone())?;
                piece.start = piece.end;
            }
            piece.end += record.bytes.len();
        }
        self.start_job(for_worker, shared, piece)
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.write_oldest()? {}
        self.workers.pause();
        self.page.drain(&mut self.out)?;
        self.out.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.flush()?;
        self.page.layout.closing(&mut self.page.text, summary);
        self.flush()
    }
}
