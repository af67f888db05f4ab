//! What a running capture shows to other threads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::aggregate::{Plan, Row};
use crate::capture::Meter;
use crate::enrich::Filtered;
use crate::model::books::Books;

/// The merger's side, as of its last round.
#[derive(Default)]
pub struct Pulse {
    /// The rounds that have moved the watermark.
    pub advances: AtomicU64,
    /// How far the watermark was behind the clock, in nanoseconds.
    pub lag: AtomicU64,
    pub held_bytes: AtomicU64,
    /// The level of `--queue-debug`, which may be changed from outside.
    pub debug: AtomicU8,
}

pub struct Gauges {
    pub pulse: Arc<Pulse>,
    pub(super) meter: Meter,
    pub(super) filtered: [Filtered; 2],
    pub plan: Option<Arc<Plan>>,
    /// Whether the kernel makes the plan's series. If not, they need the stream.
    pub in_kernel: bool,
}

impl Gauges {
    /// All but `emitted` and `skipped`, which are the stream's to tell.
    pub fn books(&self, event: u16) -> Books {
        let mut books = self.meter.books(event);
        let by_stages = self.filtered.iter().map(|it| it.0[usize::from(event)].load(Relaxed));
        books.filtered += by_stages.sum::<u64>();
        books
    }

    /// The series that the kernel makes. `number_of` finds an event in the catalog.
    pub fn rows(&self, number_of: impl Fn(&str) -> Option<u16>) -> io::Result<Vec<Row>> {
        let Some(plan) = self.plan.as_ref().filter(|_| self.in_kernel) else {
            return Ok(Vec::new());
        };
        let plain = plan.series.iter().enumerate().filter(|(_, it)| it.is_in_the_books());
        let plain = plain.filter_map(|(series, it)| {
            let words = vec![self.meter.matched(number_of(&it.name)?)];
            Some(Row { series, labels: Some(Vec::new()), words })
        });
        Ok(plain.chain(self.meter.cells()?.into_iter().map(|cell| plan.row_of(cell))).collect())
    }
}
