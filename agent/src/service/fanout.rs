//! The end of a capture's pipeline: keeps the stream's side of the books, and feeds every output.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::output::Queue;
use crate::model::books::Summary;
use crate::model::stream::{Block, Sink};
use crate::model::tally::Tally;
use crate::spans::Pairing;

/// How long the outputs have to take the rest of a stream that has ended.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);

/// What has come through the stream so far.
#[derive(Clone)]
pub struct Passed(Arc<Mutex<Tally>>);

impl Passed {
    pub fn new(events: usize) -> Self {
        Self(Arc::new(Mutex::new(Tally::new(events))))
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.0.lock().expect("nothing panics while it counts")
    }
}

pub struct Fanout {
    pub capture: String,
    pub passed: Passed,
    /// Makes the metrics that the kernel cannot.
    pub counting: Option<Box<dyn Sink>>,
    pub pairing: Option<Pairing>,
    /// Recordings take events, since spans are paired when they are replayed.
    pub of_events: Vec<Arc<Queue>>,
    pub of_spans: Vec<Arc<Queue>>,
}

impl Fanout {
    fn queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.of_events.iter().chain(&self.of_spans)
    }
}

impl Sink for Fanout {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.counting.as_mut().map_or(Ok(()), |sink| sink.write(block))?;
        self.of_events.iter().for_each(|queue| queue.push(block));
        let paired = self.pairing.as_mut().map(|pairing| pairing.pair(block));
        let shown = paired.as_ref().unwrap_or(block);
        if !shown.records.is_empty() {
            self.of_spans.iter().for_each(|queue| queue.push(shown));
        }
        let mut tally = self.passed.tally();
        block.records().for_each(|record| tally.pass(&record));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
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
