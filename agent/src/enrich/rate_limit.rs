//! The rate limit of a capture whose answers only the agent can tell from noise.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tripline_common::budget::Rate;
use tripline_stream::loss::{Cause, Gap, Summary};
use tripline_stream::model::stream::{Block, Sink};

/// What a [`Limiter`] has left out, for any thread to read.
pub struct Shed {
    /// By event. A span counts as its end.
    hits: Box<[AtomicU64]>,
    gaps: AtomicU64,
}

impl Shed {
    pub fn new(events: usize) -> Arc<Self> {
        Arc::new(Self { hits: (0..events).map(|_| 0.into()).collect(), gaps: 0.into() })
    }

    /// Corrects books that counted the hits before the limit.
    pub fn settle(&self, summary: &mut Summary) {
        summary.gaps += self.gaps.load(Relaxed);
        let shed = self.hits.iter().map(|hits| hits.load(Relaxed));
        for (counts, shed) in summary.events.iter_mut().zip(shed).filter(|(_, shed)| *shed > 0) {
            counts.emitted = counts.emitted.saturating_sub(shed);
            *counts.lost.entry(Cause::RateLimit).or_default() += shed;
        }
    }
}

pub struct Limiter {
    rate: Rate,
    /// For each event, the time up to which it has used its allowance.
    used_until: Vec<u64>,
    shed: Arc<Shed>,
}

impl Limiter {
    pub fn new(per_second: u32, shed: Arc<Shed>) -> Self {
        Self { rate: Rate::per_second(per_second), used_until: vec![0; shed.hits.len()], shed }
    }

    pub fn apply(&mut self, block: &Block) -> Block {
        let (mut out, mut gaps) = (Vec::with_capacity(block.records.len()), Vec::<Gap>::new());
        let last = block.records().map(|record| record.header.ts).max().unwrap_or(0);
        for record in block.records() {
            let (ts, event) =
                (record.header.ts, record.span().map_or(record, |it| it.end).header.event);
            match self.used_until.get_mut(usize::from(event)) {
                Some(used) if !self.rate.allows(*used, ts) => {
                    match gaps.iter_mut().find(|gap| gap.event == event) {
                        Some(gap) => gap.count = gap.count.map(|count| count + 1),
                        None => {
                            let (count, cause) = (Some(1), Cause::RateLimit);
                            let gap = Gap { from: ts, ts: last, cpu: None, event, count, cause };
                            gap.write_ahead(&mut out);
                            gaps.push(gap);
                        }
                    }
                    continue;
                }
                Some(used) => *used = ts.max(*used) + self.rate.interval,
                None => {}
            }
            out.extend_from_slice(record.bytes);
        }
        for gap in gaps {
            gap.write(&mut out);
            self.shed.hits[usize::from(gap.event)].fetch_add(gap.count.unwrap_or(0), Relaxed);
            self.shed.gaps.fetch_add(1, Relaxed);
        }
        Block { records: out.into(), ..block.clone() }
    }

    pub fn into_sink(self, next: Box<dyn Sink>) -> impl Sink {
        Limited { limiter: self, next }
    }
}

struct Limited {
    limiter: Limiter,
    next: Box<dyn Sink>,
}

impl Sink for Limited {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.next.write(&self.limiter.apply(block))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        let mut summary = summary.clone();
        self.limiter.shed.settle(&mut summary);
        self.next.finish(&summary)
    }
}
