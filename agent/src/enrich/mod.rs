//! Adds to records what only the local host can tell.

pub mod ended;
pub mod held;
pub mod limit;
mod lookups;
pub mod paths;
pub mod pointees;
pub mod reread;
pub mod stacks;
mod unread_links;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::books::Summary;
use crate::model::stream::{Block, Sink};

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

/// Hits that the kernel emitted and a stage then filtered, by event.
#[derive(Clone)]
pub struct Filtered(pub Arc<[AtomicU64]>);

impl Filtered {
    pub fn new(events: usize) -> Self {
        Self((0..events).map(|_| AtomicU64::new(0)).collect())
    }

    fn count(&self, event: usize) {
        self.0[event].fetch_add(1, Relaxed);
    }

    fn settle(&self, summary: &Summary) -> Summary {
        let mut summary = summary.clone();
        for (books, filtered) in
            summary.events.iter_mut().zip(self.0.iter().map(|it| it.load(Relaxed)))
        {
            books.emitted -= filtered;
            books.filtered += filtered;
        }
        summary
    }
}
