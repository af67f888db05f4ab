//! What a running capture shows to other threads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64};

use tripline_stream::loss::LossAccount;
use tripline_stream::model::span::SpanCounts;

use crate::capture::{KernelSeries, OpenSpans};
use crate::plan::metrics::{MetricsPlan, SeriesRow};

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

pub struct LiveState {
    pub merger: Arc<MergerStatus>,
    pub(super) kernel_series: KernelSeries,
    pub plan: Option<Arc<MetricsPlan>>,
    /// Whether the kernel makes the plan's series. If not, they need the stream.
    pub in_kernel: bool,
    pub open_spans: Option<OpenSpans>,
    pub loss: Arc<LossAccount>,
}

impl LiveState {
    /// The spans that the kernel dealt with alone, as in a
    /// [`Summary`](tripline_stream::loss::Summary).
    pub fn kernel_spans(&self) -> Vec<SpanCounts> {
        self.open_spans.as_ref().map(OpenSpans::counts).unwrap_or_default()
    }

    /// Takes the starts that the kernel still holds.
    pub(super) fn held_starts(&self) -> io::Result<Vec<u8>> {
        self.open_spans.as_ref().map_or(Ok(Vec::new()), |table| table.take_held(|_| true))
    }

    /// The series that the kernel makes. `number_of` finds an event in the catalog.
    pub fn rows(&self, number_of: impl Fn(&str) -> Option<u16>) -> io::Result<Vec<SeriesRow>> {
        let Some(plan) = self.plan.as_ref().filter(|_| self.in_kernel) else {
            return Ok(Vec::new());
        };
        let plain = plan.series.iter().enumerate().filter(|(_, planned)| planned.is_hit_count());
        let plain = plain.filter_map(|(series, planned)| {
            let words = vec![self.kernel_series.matched(number_of(&planned.name)?)];
            Some(SeriesRow { series, labels: Some(Vec::new()), words })
        });
        Ok(plain
            .chain(self.kernel_series.cells()?.into_iter().map(|cell| plan.row_of(cell)))
            .collect())
    }
}
