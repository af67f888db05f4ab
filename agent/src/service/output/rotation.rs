//! Writes the stream as a series of files. Each is whole, with its own opening and its own event
//! counts.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use tripline_stream::loss::counter::StreamCounter;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::{Block, Sink};
use tripline_stream::output::json;
use tripline_stream::recording::{Timed, Writer};

use super::{Output, Queue, Retention};

#[derive(Clone, Copy)]
pub enum FileFormat {
    Json,
    Recording,
}

enum FileEncoder {
    Json(Box<dyn Sink>),
    Recording(Box<Writer<File>>),
}

struct CurrentFile {
    encoder: FileEncoder,
    file: File,
    path: PathBuf,
    counter: StreamCounter,
    ends: Instant,
    /// When the uncommitted records are due to be committed.
    due: Option<Instant>,
    committed_len: u64,
}

pub struct RotatingFiles {
    catalog: Catalog,
    format: FileFormat,
    retention: Retention,
    /// A file is created for its first record, so a quiet capture leaves no empty ones.
    current: Option<CurrentFile>,
}

impl CurrentFile {
    fn sink(&mut self) -> &mut dyn Sink {
        match &mut self.encoder {
            FileEncoder::Json(sink) => &mut **sink,
            FileEncoder::Recording(writer) => &mut **writer,
        }
    }

    /// What someone else has done to the file, after which it is of no use to write to it.
    fn damage(&self) -> Option<&'static str> {
        match self.file.metadata().ok()? {
            found if found.nlink() == 0 => Some("deleted"),
            found if found.len() < self.committed_len => Some("truncated"),
            _ => None,
        }
    }
}

impl RotatingFiles {
    pub fn new(catalog: &Catalog, format: FileFormat, retention: Retention) -> Self {
        Self { catalog: catalog.clone(), format, retention, current: None }
    }

    fn open(&self) -> Result<CurrentFile> {
        let (file, path) = self.retention.create()?;
        let encoder = || -> Result<_> {
            self.retention.make_room(&path, self.retention.limits.rotate_size())?;
            let (catalog, out) = (&self.catalog, file.try_clone()?);
            let encoder = match self.format {
                FileFormat::Json => {
                    json::new(catalog, out).map(|sink| FileEncoder::Json(Box::new(sink)))
                }
                FileFormat::Recording => {
                    Writer::new(catalog, out).map(|writer| FileEncoder::Recording(writer.into()))
                }
            };
            encoder.with_context(|| format!("cannot write {}", path.display()))
        };
        let encoder = encoder().inspect_err(|_| _ = fs::remove_file(&path))?;
        let counter = StreamCounter::new(self.catalog.events.len());
        let ends = Instant::now() + self.retention.limits.rotate_age;
        Ok(CurrentFile { encoder, file, path, counter, ends, due: None, committed_len: 0 })
    }

    /// Lets go of a damaged file. That is a failure if it takes uncommitted records with it.
    fn leave_if_damaged(&mut self) -> Result<()> {
        let Some(damage) = self.current.as_ref().and_then(CurrentFile::damage) else {
            return Ok(());
        };
        let Some(CurrentFile { path, due, .. }) = self.current.take() else { return Ok(()) };
        if due.is_some() {
            bail!("{} was {damage} while it was being written", path.display());
        }
        log::warn!("{} was {damage} while in use; later events go to a new file", path.display());
        Ok(())
    }

    /// Runs a step on the current file. A failure leaves the file as its last commit did.
    fn attempt(&mut self, step: impl FnOnce(&mut CurrentFile) -> io::Result<()>) -> Result<()> {
        let Some(mut current) = self.current.take() else { return Ok(()) };
        let Err(error) = step(&mut current) else {
            self.current = Some(current);
            return Ok(());
        };
        let _ = match current.committed_len {
            0 => fs::remove_file(&current.path),
            _ if current.damage().is_some() => Ok(()),
            len => current.file.set_len(len),
        };
        Err(error).with_context(|| format!("cannot write {}", current.path.display()))
    }
}

impl Output for RotatingFiles {
    fn write(&mut self, block: &Block) -> Result<()> {
        self.leave_if_damaged()?;
        if self.current.is_none() {
            self.current = Some(self.open()?);
        }
        let full = self.retention.limits.rotate_size();
        self.attempt(|current| {
            for record in block.records() {
                // A span stands for the two hits that it replaces.
                match record.span() {
                    Some(span) => {
                        [span.start, span.end].iter().for_each(|end| current.counter.pass(end))
                    }
                    None => current.counter.pass(&record),
                }
            }
            current.sink().write(block)?;
            // A file whose length lagged behind the worker pool could outgrow its quota.
            current.sink().flush()?;
            let chunk_due = match &current.encoder {
                FileEncoder::Recording(writer) if current.file.metadata()?.len() < full => {
                    writer.deadline()
                }
                _ => None,
            };
            // A recording's commit can wait for its open chunk, and any other is due at once.
            current.due = current.due.or(chunk_due).min(chunk_due).or_else(|| Some(Instant::now()));
            Ok(())
        })
    }

    fn deadline(&self) -> Option<Instant> {
        self.current.as_ref().map(|current| current.due.unwrap_or(current.ends).min(current.ends))
    }

    fn commit(&mut self, _: &Queue) -> Result<()> {
        let (full, mut is_over) = (self.retention.limits.rotate_size(), false);
        self.leave_if_damaged()?;
        self.attempt(|current| match &mut current.encoder {
            FileEncoder::Json(sink) => sink.flush(),
            FileEncoder::Recording(writer) => writer.seal(),
        })?;
        self.leave_if_damaged()?;
        self.attempt(|current| {
            let found = current.file.metadata()?;
            (current.committed_len, current.due) = (found.len(), None);
            is_over = found.len() >= full || current.ends <= Instant::now();
            Ok(())
        })?;
        // The events are safe even if their summary finds no room.
        if is_over && let Err(error) = self.close() {
            log::warn!("{error:#}");
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        self.leave_if_damaged()?;
        self.attempt(|current| {
            let summary = current.counter.summary();
            current.sink().finish(&summary)
        })?;
        let Some(CurrentFile { file, path, .. }) = self.current.take() else { return Ok(()) };
        self.retention.make_room(&path, file.metadata()?.len())
    }
}
