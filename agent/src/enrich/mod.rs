//! Adds to records what only the local host can tell.

pub mod ended;
pub mod held;
mod lookups;
pub mod paths;
pub mod pointees;
pub mod rate_limit;
pub mod reread;
mod unread_links;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tripline_stream::loss::Summary;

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
        for (counts, filtered) in
            summary.events.iter_mut().zip(self.0.iter().map(|it| it.load(Relaxed)))
        {
            counts.emitted -= filtered;
            counts.filtered += filtered;
        }
        summary
    }
}
