//! A capture's outputs. Each has a task and a bounded queue, so none can stall another.

mod dropped_range;
mod flight;
mod otlp;
mod queue;
mod retention;
mod rotation;

use std::io;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use tripline_stream::model::stream::Block;

use self::dropped_range::DroppedRange;
pub use self::flight::FlightOutput;
pub use self::otlp::OtlpOutput;
use self::queue::QueueEvent;
pub use self::queue::{Queue, QueueItem};
pub use self::retention::Retention;
pub use self::rotation::{FileFormat, RotatingFiles};
use crate::sys::task;

/// An output is left alone for this long after a failure.
const BACKOFF: Duration = Duration::from_secs(1);

/// If any method fails, all that was written since the last commit is gone, and the output must
/// be ready to start afresh.
pub trait Output: Send {
    fn write(&mut self, block: &Block) -> Result<()>;

    /// When it next wants a commit.
    fn deadline(&self) -> Option<Instant>;

    /// Makes what was written safe. It may wait on the queue, and count there what is refused.
    fn commit(&mut self, queue: &Queue) -> Result<()>;

    /// Closes the output, after the last commit.
    fn close(&mut self) -> Result<()> {
        Ok(())
    }

    /// Asks for a snapshot, which only a flight recorder takes.
    fn trigger(&mut self) {}
}

pub fn spawn(capture: &str, queue: Arc<Queue>, output: Box<dyn Output>) -> io::Result<()> {
    let title = format!("{capture}: the {} output", queue.name);
    let name = format!("tripline-{}", queue.name);
    let missing = DroppedRange::default();
    let worker = OutputWorker { title, queue, output, missing, backoff_until: None };
    task::spawn(&name, worker.run())
}

struct OutputWorker {
    title: String,
    queue: Arc<Queue>,
    output: Box<dyn Output>,
    /// What has been dropped, and is not yet marked as a gap in the output.
    missing: DroppedRange,
    backoff_until: Option<Instant>,
}

impl OutputWorker {
    async fn run(mut self) {
        loop {
            let deadline = self.backoff_until.or(self.output.deadline());
            match self.queue.next(deadline).await {
                QueueEvent::Item(QueueItem::Block(block)) => self.write(&block),
                QueueEvent::Item(QueueItem::Dropped(range)) => self.missing.join(range),
                QueueEvent::Item(QueueItem::Trigger) => self.output.trigger(),
                QueueEvent::Deadline => {}
                QueueEvent::End => break,
            }
            let now = Instant::now();
            self.backoff_until = self.backoff_until.filter(|&until| until > now);
            self.mark_missing();
            if self.output.deadline().is_some_and(|due| due <= now) {
                self.commit();
            }
        }
        self.backoff_until = None;
        self.mark_missing();
        self.commit();
        let closed = self.output.close();
        self.check(closed);
        self.queue.mark_done();
    }

    fn write(&mut self, block: &Block) {
        self.queue.pending().add(block);
        if self.backoff_until.is_some() {
            return self.drop_pending();
        }
        let written = self.output.write(block);
        self.check(written);
    }

    fn mark_missing(&mut self) {
        if self.backoff_until.is_none() && !self.missing.is_empty() {
            let gaps = take(&mut self.missing).into_gaps();
            self.write(&gaps);
        }
    }

    fn commit(&mut self) {
        let committed = self.output.commit(&self.queue);
        if self.check(committed) && !self.queue.pending().is_empty() {
            self.queue.delivered.fetch_add(take(&mut *self.queue.pending()).len(), Relaxed);
            if self.queue.failing.swap(false, Relaxed) {
                log::info!("{} works again", self.title);
            }
        }
    }

    fn check(&mut self, result: Result<()>) -> bool {
        let Err(error) = result else { return true };
        if !self.queue.failing.swap(true, Relaxed) {
            log::error!("{} drops events until it works again: {error:#}", self.title);
        }
        self.drop_pending();
        self.backoff_until = Some(Instant::now() + BACKOFF);
        false
    }

    fn drop_pending(&mut self) {
        let pending = take(&mut *self.queue.pending());
        self.queue.count_dropped(&pending);
        self.missing.join(pending);
    }
}
