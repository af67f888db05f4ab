//! The one place where a live capture's counts are put together.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use super::counter::StreamCounter;
use super::{Cause, EventCounts, Gap, Summary};
use crate::model::span::SpanCounts;
use crate::model::stream::{Block, Sink};

/// Accounts for every hit of a running capture, for any thread to read. A command's summary and
/// the service's metrics both come from it. In the order of a hit's way:
///
/// | who counts | what |
/// |---|---|
/// | the eBPF programs | `hits`, and those that they filter or lose |
/// | the collector, in gaps | hits for which the kernel ran no program: `withheld` or `skipped` |
/// | stages that filter, as for `--path` | [`Self::count_filtered`] |
/// | [`Self::into_stage`] | `emitted`, and the gaps |
/// | the agent's rate limit | [`Self::count_shed`] |
///
/// `hits` and `emitted` are counted independently, so their balance is a check.
pub struct LossAccount {
    counted_by_programs: Box<dyn Fn(u16) -> EventCounts + Send + Sync>,
    stream: Mutex<StreamCounter>,
    /// These two are indexed by event.
    filtered: Box<[AtomicU64]>,
    shed: Box<[AtomicU64]>,
    shed_gaps: AtomicU64,
}

impl LossAccount {
    /// `counted_by_programs` reads an event's `hits`, `filtered` and `lost` from the kernel.
    pub fn new(
        events: usize,
        counted_by_programs: impl Fn(u16) -> EventCounts + Send + Sync + 'static,
    ) -> Self {
        let zeroes = || (0..events).map(|_| AtomicU64::new(0)).collect();
        Self {
            counted_by_programs: Box::new(counted_by_programs),
            stream: StreamCounter::new(events).into(),
            filtered: zeroes(),
            shed: zeroes(),
            shed_gaps: 0.into(),
        }
    }

    /// How many events it has.
    pub fn events(&self) -> usize {
        self.filtered.len()
    }

    fn stream(&self) -> MutexGuard<'_, StreamCounter> {
        self.stream.lock().expect("nothing panics while it counts")
    }

    /// Counts a hit that a stage before [`Self::into_stage`] has rejected.
    pub fn count_filtered(&self, event: usize) {
        self.filtered[event].fetch_add(1, Relaxed);
    }

    /// Counts the hits that a rate limit after [`Self::into_stage`] has replaced by this gap.
    pub fn count_shed(&self, gap: &Gap) {
        self.shed[usize::from(gap.event)].fetch_add(gap.count.unwrap_or(0), Relaxed);
        self.shed_gaps.fetch_add(1, Relaxed);
    }

    /// A stage that counts the records that pass it, and gives `next` the final summary.
    pub fn into_stage(self: Arc<Self>, next: Box<dyn Sink>) -> impl Sink {
        AccountingStage { account: self, next }
    }

    /// The counts so far. Hits that are still on their way are in `hits` alone.
    pub fn summary(&self) -> Summary {
        // The stream is read first, so that the programs have counted every loss that it marks.
        let mut summary = self.stream().summary();
        summary.gaps += self.shed_gaps.load(Relaxed);
        for (event, counts) in summary.events.iter_mut().enumerate() {
            let kernel = (self.counted_by_programs)(event as u16);
            // The stream also tells of losses that no program saw.
            let unseen = counts.lost.iter().filter(|(cause, _)| !kernel.lost.contains_key(cause));
            counts.hits = kernel.hits + unseen.map(|(_, count)| count).sum::<u64>();
            counts.filtered = kernel.filtered + self.filtered[event].load(Relaxed);
            counts.lost.extend(kernel.lost);
            if let shed @ 1.. = self.shed[event].load(Relaxed) {
                counts.emitted = counts.emitted.saturating_sub(shed);
                *counts.lost.entry(Cause::RateLimit).or_default() += shed;
            }
        }
        summary
    }

    /// What the collector knows when a capture has ended, in the form that the stages before
    /// [`Self::into_stage`] pass on. Its `skipped` replaces the stream's, whose gaps cannot tell
    /// zero from unknown.
    pub fn ending(skipped: Vec<Option<u64>>, ended: u64, kernel_spans: Vec<SpanCounts>) -> Summary {
        let events =
            skipped.into_iter().map(|skipped| EventCounts { skipped, ..Default::default() });
        Summary { events: events.collect(), ended: Some(ended), kernel_spans, ..Default::default() }
    }

    /// Completes the counts with an [`Self::ending`].
    pub fn final_summary(&self, ending: &Summary) -> Summary {
        let mut summary = self.summary();
        for (counts, last) in summary.events.iter_mut().zip(&ending.events) {
            counts.skipped = last.skipped;
        }
        Summary { ended: ending.ended, kernel_spans: ending.kernel_spans.clone(), ..summary }
    }
}

struct AccountingStage {
    account: Arc<LossAccount>,
    next: Box<dyn Sink>,
}

impl Sink for AccountingStage {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        let mut counter = self.account.stream();
        block.records().for_each(|record| counter.pass(&record));
        drop(counter);
        self.next.write(block)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }

    fn finish(&mut self, ending: &Summary) -> io::Result<()> {
        self.next.finish(&self.account.final_summary(ending))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use tripline_common::record::Header;

    use super::*;
    use crate::model::record::RecordWriter;

    struct SummarySink(Sender<Summary>);

    impl Sink for SummarySink {
        fn write(&mut self, _: &Block) -> io::Result<()> {
            Ok(())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }

        fn finish(&mut self, summary: &Summary) -> io::Result<()> {
            self.0.send(summary.clone()).map_err(io::Error::other)
        }
    }

    #[test]
    fn every_hit_is_counted_once_wherever_it_leaves() {
        let gap =
            |cause, count| Gap { from: 1, ts: 2, cpu: None, event: 0, count: Some(count), cause };
        let lost = [(Cause::RingFull, 3), (Cause::RateLimit, 1)].into();
        let kernel = EventCounts { hits: 20, filtered: 10, lost, ..Default::default() };
        let account = Arc::new(LossAccount::new(1, move |_| kernel.clone()));
        assert_eq!(account.summary().events[0].total_lost(), 4, "before any gap has arrived");

        // Of the six hits that the programs sent, a stage rejects one and the limit sheds two.
        let mut records = Vec::new();
        (0..5).for_each(|_| _ = RecordWriter::new(&mut records, Header::default(), &[]));
        for (cause, count) in [(Cause::RingFull, 3), (Cause::Withheld, 4), (Cause::Skipped, 7)] {
            gap(cause, count).write(&mut records);
        }
        let (sender, summaries) = channel();
        let mut stage = account.clone().into_stage(Box::new(SummarySink(sender)));
        account.count_filtered(0);
        stage.write(&Block { records: records.into(), ..Block::default() }).unwrap();
        account.count_shed(&gap(Cause::RateLimit, 2));

        let lost = [(Cause::RingFull, 3), (Cause::RateLimit, 3), (Cause::Withheld, 4)].into();
        let expected = EventCounts { hits: 24, filtered: 11, emitted: 3, lost, skipped: Some(7) };
        assert_eq!(expected.hits, expected.filtered + expected.emitted + expected.total_lost());
        assert_eq!(account.summary().events[0], expected);

        stage.finish(&LossAccount::ending(vec![None], 9, vec![])).unwrap();
        let last = summaries.recv().unwrap();
        assert_eq!(last.events, [EventCounts { skipped: None, ..expected }]);
        assert_eq!((last.gaps, last.ended), (4, Some(9)));
    }
}
