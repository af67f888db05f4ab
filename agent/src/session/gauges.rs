//! What a running capture shows to other threads.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use tripline_common::record::meta;
use tripline_stream::loss::EventCounts;
use tripline_stream::model::record::{Record, Records};
use tripline_stream::model::span::SpanCounts;

use crate::capture::{Meter, OpenSpans};
use crate::enrich::Filtered;
use crate::enrich::rate_limit::Shed;
use crate::plan::metrics::{Plan, Row};

/// The merger's side, as of its last round.
#[derive(Default)]
pub struct MergerStatus {
    /// The rounds that have moved the watermark.
    pub advances: AtomicU64,
    /// How far the watermark was behind the clock, in nanoseconds.
    pub lag: AtomicU64,
    pub held_bytes: AtomicU64,
    /// The level of `--queue-debug`, which may be changed from outside.
    pub debug: AtomicU8,
    /// Notified when a probed file has been replaced by one that only a new capture could probe.
    pub outdated: tokio::sync::Notify,
}

pub struct Gauges {
    pub pulse: Arc<MergerStatus>,
    pub(super) meter: Meter,
    pub(super) filtered: [Filtered; 2],
    pub plan: Option<Arc<Plan>>,
    /// Whether the kernel makes the plan's series. If not, they need the stream.
    pub in_kernel: bool,
    pub open_spans: Option<OpenSpans>,
    /// By event: whether its thread's exit leaves its span open.
    pub(super) dies_with_thread: Vec<bool>,
    pub shed: Arc<Shed>,
}

impl Gauges {
    /// As in a [`Summary`](tripline_stream::loss::Summary).
    pub fn kernel_spans(&self) -> Vec<SpanCounts> {
        self.open_spans.as_ref().map(OpenSpans::counts).unwrap_or_default()
    }

    /// The starts that the kernel still holds, but for those of threads that have gone.
    pub(super) fn held_starts(&self) -> io::Result<Vec<u8>> {
        let held = self.open_spans.as_ref().map(OpenSpans::held).transpose()?.unwrap_or_default();
        let is_open = |start: &Record| {
            self.dies_with_thread.get(meta::catalog_index(start.header.event)) != Some(&true)
                || Path::new(&format!("/proc/{}", start.header.tid)).exists()
        };
        Ok(Records::new(&held).filter(is_open).flat_map(|start| start.bytes).copied().collect())
    }

    /// All but `emitted` and `skipped`, which are the stream's to tell.
    pub fn counts(&self, event: u16) -> EventCounts {
        let mut counts = self.meter.counts(event);
        let by_stages = self.filtered.iter().map(|it| it.0[usize::from(event)].load(Relaxed));
        counts.filtered += by_stages.sum::<u64>();
        counts
    }

    /// The series that the kernel makes. `number_of` finds an event in the catalog.
    pub fn rows(&self, number_of: impl Fn(&str) -> Option<u16>) -> io::Result<Vec<Row>> {
        let Some(plan) = self.plan.as_ref().filter(|_| self.in_kernel) else {
            return Ok(Vec::new());
        };
        let plain = plan.series.iter().enumerate().filter(|(_, it)| it.is_hit_count());
        let plain = plain.filter_map(|(series, it)| {
            let words = vec![self.meter.matched(number_of(&it.name)?)];
            Some(Row { series, labels: Some(Vec::new()), words })
        });
        Ok(plain.chain(self.meter.cells()?.into_iter().map(|cell| plan.row_of(cell))).collect())
    }
}
