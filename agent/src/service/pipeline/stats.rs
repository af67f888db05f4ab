//! What the rest of the service can read of a capture's pipeline.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tripline_stream::loss::Summary;
use tripline_stream::model::span::SpanCounts;

use super::fanout::SharedPairing;
use super::series::StreamSeries;
use crate::capture::OpenSpans;
use crate::plan::metrics::SeriesRow;
use crate::service::output::Queue;
use crate::session::LiveState;

/// The live statistics of one run of a capture.
pub struct PipelineStats {
    pub events: Vec<String>,
    pub live: Arc<LiveState>,
    pub pairing: SharedPairing,
    pub stream_series: Option<StreamSeries>,
    pub queues: Vec<Arc<Queue>>,
}

impl PipelineStats {
    /// The counts so far. Hits that are still on their way are in `hits` alone.
    pub fn counts(&self) -> Summary {
        self.live.loss.summary()
    }

    pub fn losses(&self) -> Losses {
        let dropped = self.queues.iter().flat_map(|queue| &queue.dropped);
        Losses {
            lost: self.counts().events.iter().map(|counts| counts.total_lost()).sum(),
            dropped: dropped.map(|count| count.load(Relaxed)).sum(),
        }
    }

    /// For each `--span`: what became of its starts, and how many the kernel has open.
    pub fn spans(&self) -> io::Result<Vec<(String, SpanCounts, Option<u64>)>> {
        let table = self.live.open_spans.as_ref();
        let open = table.map(OpenSpans::open).transpose()?;
        let pairing = self.pairing.lock();
        let Some(pairing) = &*pairing else { return Ok(Vec::new()) };
        let with_open = |(name, mut counts): (String, SpanCounts)| {
            let starts =
                || pairing.starts().filter(|(span, _)| *span == name).map(|(_, event)| event);
            if let Some(table) = table.filter(|_| self.live.in_kernel) {
                counts.evicted = starts().map(|event| table.unmeasured(event)).sum();
            }
            let count = open.as_ref().map(|open| starts().filter_map(|at| open.get(&at)).sum());
            (name, counts, count)
        };
        Ok(pairing.counts(&self.live.kernel_spans()).into_iter().map(with_open).collect())
    }

    pub fn rows(&self) -> io::Result<Vec<SeriesRow>> {
        let numbers: HashMap<_, _> = self.events.iter().map(String::as_str).zip(0..).collect();
        let mut rows = self.live.rows(|name| numbers.get(name).copied())?;
        self.stream_series.iter().for_each(|stream_series| stream_series.add_rows(&mut rows));
        Ok(rows)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Losses {
    /// The hits that were lost before the outputs' queues.
    pub lost: u64,
    /// The hits that outputs dropped.
    pub dropped: u64,
}

impl Losses {
    pub fn plus(self, other: Self) -> Self {
        Self { lost: self.lost + other.lost, dropped: self.dropped + other.dropped }
    }
}
