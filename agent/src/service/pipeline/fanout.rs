//! The end of a capture's pipeline: counts what the stream held, and feeds every output.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tripline_stream::loss::Summary;
use tripline_stream::model::span::SpanCounts;
use tripline_stream::model::stream::{Block, Sink};
use tripline_stream::spans::Pairing;

use crate::enrich::rate_limit::Limiter;
use crate::service::output::Queue;
use crate::session::{LiveState, Session};

/// How long the outputs have to take the rest of a stream that has ended.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);

/// The pairing of spans, which other threads read the counts of.
#[derive(Clone)]
pub struct SharedPairing(Arc<Mutex<Option<Pairing>>>);

impl SharedPairing {
    pub fn lock(&self) -> MutexGuard<'_, Option<Pairing>> {
        self.0.lock().expect("nothing panics while it pairs")
    }
}

fn push(queues: &[Arc<Queue>], block: &Block) {
    queues.iter().filter(|_| !block.records.is_empty()).for_each(|queue| queue.push(block));
}

pub struct Fanout {
    pub capture: String,
    pub pairing: SharedPairing,
    live: Arc<LiveState>,
    /// Makes the metrics that the kernel cannot.
    counting: Option<Box<dyn Sink>>,
    /// The rate limit, if the kernel leaves it to the agent.
    limiter: Option<Limiter>,
    /// These take every hit: a flight recorder, so that its window is whole, and a recording of
    /// spans, since those are paired and chosen only on replay.
    of_hits: Vec<Arc<Queue>>,
    /// These take spans in place of their hits, within the limit.
    limited: Vec<Arc<Queue>>,
    /// The spans' counts, as the outputs have been told them.
    told: Vec<(String, SpanCounts)>,
}

impl Fanout {
    pub fn new(
        capture: &str,
        session: &Session,
        counting: Option<Box<dyn Sink>>,
        pairing: Option<Pairing>,
    ) -> Self {
        let live = session.live.clone();
        Self {
            capture: capture.into(),
            told: pairing.as_ref().map(|pairing| pairing.counts(&[])).unwrap_or_default(),
            pairing: SharedPairing(Arc::new(pairing.into())),
            counting,
            limiter: session.late_limit.map(|limit| Limiter::new(limit, live.loss.clone())),
            of_hits: Vec::new(),
            limited: Vec::new(),
            live,
        }
    }

    pub fn add(&mut self, queue: Arc<Queue>) {
        let has_spans = self.pairing.lock().is_some();
        let takes_hits = queue.name == "flight" || queue.name == "recording" && has_spans;
        if takes_hits { &mut self.of_hits } else { &mut self.limited }.push(queue);
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.of_hits.iter().chain(&self.limited)
    }

    fn push_limited(&mut self, block: &Block) {
        let limiter = self.limiter.as_mut().filter(|_| !self.limited.is_empty());
        let within = limiter.map(|limiter| limiter.apply(block));
        push(&self.limited, within.as_ref().unwrap_or(block));
    }

    /// Passes on what the pairer makes, with the change in its counts, which each file adds up.
    fn show(&mut self, block: &Block, pair: impl FnOnce(&mut Pairing) -> Block) {
        let shared = self.pairing.clone();
        let mut pairing = shared.lock();
        let Some(pairing) = pairing.as_mut().filter(|_| !self.limited.is_empty()) else {
            return self.push_limited(block);
        };
        let (paired, counts) = (pair(pairing), pairing.counts(&self.live.kernel_spans()));
        let dropped = |counts: &[(String, SpanCounts)]| -> u64 {
            counts.iter().map(|(_, span)| span.discarded + span.evicted + span.unfinished).sum()
        };
        if paired.records.is_empty() && dropped(&counts) == dropped(&self.told) {
            return;
        }
        let mut records = paired.records.to_vec();
        let ts = paired
            .records()
            .chain(block.records())
            .map(|record| record.header.ts)
            .max()
            .unwrap_or(0);
        for ((name, now), (_, told)) in counts.iter().zip(&self.told) {
            now.write_since(told, name, ts, &mut records);
        }
        self.told = counts;
        self.push_limited(&Block { records: records.into(), ..paired });
    }
}

impl Sink for Fanout {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.counting.as_mut().map_or(Ok(()), |sink| sink.write(block))?;
        push(&self.of_hits, block);
        self.show(block, |pairing| pairing.pair(block));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.show(&Block::default(), |pairing| pairing.finish(summary.ended));
        self.queues().for_each(|queue| queue.close());
        let deadline = Instant::now() + LONGEST_DRAIN;
        for queue in self.queues().filter(|queue| !queue.drain(deadline)) {
            let (capture, name) = (&self.capture, queue.name);
            log::error!("{capture}: gave up on the {name} output, which did not finish in time");
        }
        Ok(())
    }
}

impl Drop for Fanout {
    fn drop(&mut self) {
        self.queues().for_each(|queue| queue.close());
    }
}
