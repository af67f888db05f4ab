//! Appends a stream to a recording.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::chunk::{Chunk, Compressor, MAGIC, Marker, SYNC, VERSION, kind};
use super::encode::{ChunkEncoder, FULL_LEN};
use super::schema;
use super::timer::Timed;
use crate::loss::Summary;
use crate::model::catalog::Catalog;
use crate::model::stream::{Block, Sink};
use crate::worker_pool::WorkerPool;

/// How long a record may wait for its chunk to fill. This is what `kill -9` can cost.
const MAX_WAIT: Duration = Duration::from_millis(500);

/// A file of chunks, between its catalog and its summary.
pub(super) struct ChunkFile<W> {
    out: W,
    marker: Marker,
    catalog: Chunk,
    records: u64,
}

impl<W: Write> ChunkFile<W> {
    pub fn create(mut out: W, catalog: &Catalog) -> io::Result<Self> {
        let catalog =
            Compressor::new().chunk(kind::CATALOG, &[&schema::write_catalog(catalog)?])?;
        let mut marker = Marker::default();
        marker[..SYNC.len()].copy_from_slice(&SYNC);
        marker[SYNC.len()..].copy_from_slice(&RandomState::new().hash_one(()).to_le_bytes());
        out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let mut file = Self { out, marker, catalog, records: 0 };
        file.append(&file.catalog.clone())?;
        Ok(file)
    }

    pub fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        let mut header = chunk.header;
        header.marker = self.marker;
        header.records_before = self.records.into();
        header.header_crc = header.crc();
        self.records += u64::from(header.records.get());
        self.out.write_all(&[header.as_bytes(), &chunk.body].concat())?;
        self.out.flush()
    }

    /// Nothing can be read without the catalog, so it is stored a second time.
    pub fn close(&mut self, summary: &Summary) -> io::Result<()> {
        self.append(&self.catalog.clone())?;
        self.append(&Compressor::new().chunk(kind::SUMMARY, &[&schema::write_summary(summary)?])?)
    }
}

/// Wrap it in a [`Timer`](super::Timer), or a stream that goes quiet keeps its last records
/// in memory.
pub struct Writer<W> {
    file: ChunkFile<W>,
    catalog: Catalog,
    encoder: ChunkEncoder,
    /// Chunks do not depend on each other, so each job makes its own of a run of blocks.
    workers: WorkerPool<(ChunkEncoder, io::Result<Vec<Chunk>>)>,
    spare: Vec<ChunkEncoder>,
    /// The blocks that the next job will encode.
    gathered: Vec<Block>,
    gathered_len: usize,
    deadline: Option<Instant>,
}

impl<W: Write> Writer<W> {
    pub fn new(catalog: &Catalog, out: W) -> io::Result<Self> {
        Ok(Self {
            file: ChunkFile::create(out, catalog)?,
            catalog: catalog.clone(),
            encoder: ChunkEncoder::new(catalog),
            workers: WorkerPool::default(),
            spare: Vec::new(),
            gathered: Vec::new(),
            gathered_len: 0,
            deadline: None,
        })
    }

    /// Writes what it holds now, whatever the deadline.
    pub fn seal(&mut self) -> io::Result<()> {
        self.join_workers()?;
        self.deadline = None;
        self.encoder.seal()?.map_or(Ok(()), |chunk| self.file.append(&chunk))
    }

    fn encode(&mut self, block: &Block) -> io::Result<()> {
        for chunk in self.encoder.push(block)? {
            self.deadline = None;
            self.file.append(&chunk)?;
        }
        if !self.encoder.is_empty() {
            self.deadline.get_or_insert_with(|| Instant::now() + MAX_WAIT);
        }
        Ok(())
    }

    fn gather(&mut self, block: &Block) -> io::Result<()> {
        self.encoder.seal()?.map_or(Ok(()), |chunk| self.file.append(&chunk))?;
        if self.gathered_len + block.records.len() >= FULL_LEN {
            if self.workers.is_full() {
                self.append_oldest()?;
            }
            let mut encoder = self.spare.pop().unwrap_or_else(|| ChunkEncoder::new(&self.catalog));
            let blocks = self.take_gathered();
            self.workers.start(move || {
                let chunks = encoder.encode_all(&blocks);
                (encoder, chunks)
            });
        }
        self.gathered_len += block.records.len();
        self.gathered.push(block.clone());
        self.deadline.get_or_insert_with(|| Instant::now() + MAX_WAIT);
        Ok(())
    }

    fn take_gathered(&mut self) -> Vec<Block> {
        self.gathered_len = 0;
        std::mem::take(&mut self.gathered)
    }

    /// Appends the oldest job's chunks, and returns whether there was a job.
    fn append_oldest(&mut self) -> io::Result<bool> {
        let Some((encoder, chunks)) = self.workers.join_oldest() else { return Ok(false) };
        self.spare.push(encoder);
        chunks?.iter().try_for_each(|chunk| self.file.append(chunk)).map(|()| true)
    }

    fn join_workers(&mut self) -> io::Result<()> {
        while self.append_oldest()? {}
        self.workers.pause();
        self.take_gathered().iter().try_for_each(|block| self.encode(block))
    }

    fn seal_if_due(&mut self) -> io::Result<()> {
        if self.deadline.is_some_and(|due| due <= Instant::now()) { self.seal() } else { Ok(()) }
    }
}

impl<W: Write + Send> Sink for Writer<W> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        match self.workers.is_needed(block.records.len()) {
            true => self.gather(block)?,
            false => self.encode(block)?,
        }
        self.seal_if_due()
    }

    /// A chunk for each pause in the stream would not compress, so this waits for the deadline.
    fn flush(&mut self) -> io::Result<()> {
        self.join_workers()?;
        self.seal_if_due()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.seal()?;
        self.file.close(summary)
    }
}

impl<W: Write + Send> Timed for Writer<W> {
    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}
