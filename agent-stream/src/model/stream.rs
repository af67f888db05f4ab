//! The ordered stream: a catalog, then blocks, then a summary.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::counts::Summary;
use super::record::Records;

/// Records in time order. A block needs only the catalog to be decoded, so blocks can be
/// dropped, stored or formatted independently.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Block {
    pub records: Bytes,
    /// Nanoseconds to add to a timestamp to get Unix time.
    pub wall_offset: i64,
    /// What the records' `FRAMES` sections index.
    pub frames: Vec<Arc<Frame>>,
}

impl Block {
    pub fn records(&self) -> Records<'_> {
        Records::new(&self.records)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub ip: u64,
    pub kernel: bool,
    /// Whether it was inlined into the next frame, which has the same `ip`.
    pub inlined: bool,
    pub symbol: Option<String>,
    /// The distance from the symbol's start, or from the module's when there is no symbol.
    pub offset: u64,
    pub module: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Where `ip` is in the module's file.
    pub file_offset: Option<u64>,
    /// The module's build id, which is empty when it is not known.
    pub build_id: Vec<u8>,
    /// For a kernel frame, the distance from its symbol to the next; otherwise 0.
    pub symbol_size: u32,
}

/// Consumes a stream. A sink is made from the catalog, and writes its opening then.
pub trait Sink: Send {
    fn write(&mut self, block: &Block) -> io::Result<()>;

    /// Makes what was written visible. It is called when no block is waiting.
    fn flush(&mut self) -> io::Result<()>;

    fn finish(&mut self, summary: &Summary) -> io::Result<()>;
}

/// A stage that changes each block on its way to a sink, and drops no hit.
pub struct Mapped<F> {
    pub change: F,
    pub next: Box<dyn Sink>,
}

impl<F: FnMut(Block) -> Block + Send> Sink for Mapped<F> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.next.write(&(self.change)(block.clone()))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.next.finish(summary)
    }
}
