use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::record::{RecordWriter, Records};

/// A record as the tests see it. The derived order is the promised one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Hit {
    ts: u64,
    cpu: u32,
    arrival: u32,
}

/// One perf record: a CPU, the times in it, and how large its records are.
type Delivery = (u32, Vec<u64>, usize);

/// Time moves on, each CPU is stalled by its own amount, and records are jittered and tied.
fn deliveries() -> impl Strategy<Value = Vec<Delivery>> {
    let size = prop_oneof![9 => 0..40usize, 1 => Just(30_000)];
    let delivery = (0..5u32, prop::collection::vec(0..12u64, 1..8), size);
    (prop::array::uniform5(0..200u64), prop::collection::vec(delivery, 0..80)).prop_map(
        |(stall, mut deliveries)| {
            for ((cpu, times, _), now) in deliveries.iter_mut().zip((200..).step_by(3)) {
                times.iter_mut().for_each(|ts| *ts += now - stall[*cpu as usize]);
            }
            deliveries
        },
    )
}

#[derive(Default)]
struct SortedRun {
    sent: Vec<Hit>,
    received: Vec<(Hit, bool)>,
    halves: usize,
}

impl SortedRun {
    fn push(&mut self, merger: &mut Merger, (cpu, times, size): &Delivery) {
        let mut bytes = Vec::new();
        for &ts in times {
            let (cpu, arrival) = (*cpu, self.sent.len() as u32);
            self.sent.push(Hit { ts, cpu, arrival });
            let header = Header { ts, cpu, tid: arrival, ..Header::default() };
            RecordWriter::new(&mut bytes, header, &vec![arrival as u8; *size]);
        }
        assert_eq!(merger.push(*cpu, &bytes), times.last().copied());
    }

    fn flush(&mut self, merger: &mut Merger, flush: Flush) {
        merger.flush(flush, |block| {
            assert!((1..=CHUNK_LEN).contains(&block.len()));
            for record in Records::new(&block) {
                let Header { ts, cpu, tid: arrival, flags, .. } = record.header;
                assert!(record.payload().iter().all(|&byte| byte == arrival as u8), "torn");
                self.received.push((Hit { ts, cpu, arrival }, flags & flag::LATE != 0));
            }
        });
    }

    /// Delivers everything, with the best true watermark after each delivery.
    fn of(deliveries: &[Delivery], capacity: usize) -> Self {
        let (mut run, mut merger) = (Self::default(), Merger::new(capacity, 0));
        for (index, delivery) in deliveries.iter().enumerate() {
            run.push(&mut merger, delivery);
            let to_come = deliveries[index + 1..].iter().flat_map(|(_, times, _)| times);
            let watermark = to_come.copied().min().unwrap_or(0);
            run.flush(&mut merger, Flush::Round { watermark, held_by: 0 });
            let due = run.sent.iter().filter(|hit| hit.ts < watermark).count();
            assert!(run.received.len() >= due, "held back a proved record");
            while merger.is_full() {
                run.halves += 1;
                run.flush(&mut merger, Flush::Half);
            }
        }
        run.flush(&mut merger, Flush::Final);
        assert_eq!((merger.held_bytes, merger.held_events), (0, 0));
        run.sent.sort();
        run
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

    #[test]
    fn equals_a_full_sort(deliveries in deliveries()) {
        let run = SortedRun::of(&deliveries, usize::MAX);
        let expected: Vec<_> = run.sent.iter().map(|&hit| (hit, false)).collect();
        prop_assert_eq!(run.received, expected);
    }

    #[test]
    fn at_the_cap_loses_nothing_and_marks_exactly_the_late(
        deliveries in deliveries(),
        capacity in 1..5000usize,
    ) {
        let run = SortedRun::of(&deliveries, capacity);
        let mut newest = 0;
        for &(hit, late) in &run.received {
            prop_assert_eq!(late, hit.ts < newest);
            prop_assert!(!late || run.halves > 0);
            newest = newest.max(hit.ts);
        }
        let mut received: Vec<_> = run.received.iter().map(|&(hit, _)| hit).collect();
        received.sort();
        prop_assert_eq!(received, run.sent);
    }

    #[test]
    fn arbitrary_bytes_do_not_panic(bytes in prop::collection::vec(prop_oneof![Just(0), Just(48), any::<u8>()], 0..400)) {
        let (mut merger, mut flushed) = (Merger::new(usize::MAX, 0), 0);
        merger.push(0, &bytes);
        merger.flush(Flush::Final, |block| flushed += block.len());
        prop_assert!(flushed <= bytes.len());
    }
}

#[test]
fn a_steady_stream_reuses_its_memory() {
    let (mut run, mut merger) = (SortedRun::default(), Merger::new(usize::MAX, 0));
    for ts in 0..2000 {
        run.push(&mut merger, &((ts % 3) as u32, vec![ts], 4000));
        run.flush(&mut merger, Flush::Round { watermark: ts.saturating_sub(10), held_by: 0 });
    }
    assert!(merger.queue.allocated() + merger.blocks.allocated() <= 3 * CHUNK_LEN);
}
