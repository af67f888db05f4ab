//! What the rest of the service sees of a capture.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use tripline_stream::loss::Summary;
use tripline_stream::model::span::SpanCounts;

use super::fanout::Passed;
use super::output::Queue;
use crate::capture::OpenSpans;
use crate::plan::metrics::{Row, Streamed};
use crate::session::Gauges;
use crate::stat::cumulative::Counters;

/// One run of a capture.
pub struct View {
    pub events: Vec<String>,
    pub gauges: Arc<Gauges>,
    pub passed: Passed,
    pub streamed: Option<Streamed>,
    pub queues: Vec<Arc<Queue>>,
}

impl View {
    /// The books so far. Hits that are still on their way are in `hits` alone.
    pub fn counts(&self) -> Summary {
        let mut summary = self.passed.tally().summary();
        for (event, counts) in (0..).zip(&mut summary.events) {
            let kernel = self.gauges.counts(event);
            // The stream also tells of losses that no program saw.
            let unseen = counts.lost.iter().filter(|(cause, _)| !kernel.lost.contains_key(cause));
            counts.hits = kernel.hits + unseen.map(|(_, count)| count).sum::<u64>();
            counts.filtered = kernel.filtered;
            counts.lost.extend(kernel.lost);
        }
        self.gauges.shed.settle(&mut summary);
        summary
    }

    fn losses(&self) -> Losses {
        let dropped = self.queues.iter().flat_map(|it| &it.dropped);
        Losses {
            lost: self.counts().events.iter().map(|it| it.total_lost()).sum(),
            dropped: dropped.map(|it| it.load(Relaxed)).sum(),
        }
    }

    /// For each `--span`: what became of its starts, and how many the kernel has open.
    pub fn spans(&self) -> io::Result<Vec<(String, SpanCounts, Option<u64>)>> {
        let table = self.gauges.open_spans.as_ref();
        let open = table.map(OpenSpans::open).transpose()?;
        let pairing = self.passed.pairing();
        let Some(pairing) = &*pairing else { return Ok(Vec::new()) };
        let with_open = |(name, mut counts): (String, SpanCounts)| {
            let starts =
                || pairing.starts().filter(|(span, _)| *span == name).map(|(_, event)| event);
            if let Some(table) = table.filter(|_| self.gauges.in_kernel) {
                counts.evicted = starts().map(|event| table.unmeasured(event)).sum();
            }
            let count = open.as_ref().map(|open| starts().filter_map(|at| open.get(&at)).sum());
            (name, counts, count)
        };
        Ok(pairing.counts(&self.gauges.kernel_spans()).into_iter().map(with_open).collect())
    }

    pub fn rows(&self) -> io::Result<Vec<Row>> {
        let numbers: HashMap<_, _> = self.events.iter().map(String::as_str).zip(0..).collect();
        let mut rows = self.gauges.rows(|name| numbers.get(name).copied())?;
        self.streamed.iter().for_each(|streamed| streamed.add_rows(&mut rows));
        Ok(rows)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Losses {
    /// Before the outputs' queues.
    pub lost: u64,
    /// By outputs.
    pub dropped: u64,
}

impl Losses {
    fn plus(self, other: Self) -> Self {
        Self { lost: self.lost + other.lost, dropped: self.dropped + other.dropped }
    }
}

#[derive(Clone, Copy, Default, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Running,
    /// For its unit's process.
    #[default]
    Waiting,
    /// It cannot run on this host as it is now.
    Disabled,
    /// Its `duration` is over, or its processes have ended.
    Ended,
}

#[derive(Clone, Default)]
pub struct Status {
    pub state: State,
    /// Why it is not running.
    pub reason: String,
    /// Of the current run, or of the last once it has ended.
    pub view: Option<Arc<View>>,
    pub counters: Option<Arc<Counters>>,
    pub fails_on_loss: bool,
    /// Its watermark has stopped moving.
    pub stalled: bool,
}

impl Status {
    pub fn running(&self) -> Option<&Arc<View>> {
        self.view.as_ref().filter(|_| self.state == State::Running)
    }

    /// Those in its stream, and the times that its counters have missed something.
    pub fn gaps(&self) -> u64 {
        let in_stream = self.view.as_ref().map_or(0, |view| view.counts().gaps);
        in_stream + self.counters.as_ref().map_or(0, |it| it.gaps())
    }
}

#[derive(Clone, Default)]
pub struct Overview {
    pub captures: BTreeMap<String, Status>,
    pub reloads: u64,
    /// Whether the last reload was refused.
    pub refused: bool,
    /// Of the runs that no capture shows any longer.
    retired: Losses,
}

impl Overview {
    /// Since the service started.
    pub fn losses(&self) -> Losses {
        let views = self.captures.values().filter_map(|it| it.view.as_ref());
        views.map(|it| it.losses()).fold(self.retired, Losses::plus)
    }

    /// Shows another run of a capture, or none, once the last has ended.
    pub fn show(&mut self, name: &str, view: Option<Arc<View>>) {
        let status = self.captures.entry(name.into()).or_default();
        if let Some(last) = std::mem::replace(&mut status.view, view) {
            self.retired = self.retired.plus(last.losses());
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.show(name, None);
        self.captures.remove(name);
    }
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Overview>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Overview> {
        self.0.lock().expect("nothing panics while it holds the overview")
    }

    /// A copy, which can be read at leisure.
    pub fn overview(&self) -> Overview {
        self.lock().clone()
    }
}
