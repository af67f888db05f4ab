use std::time::Duration;

use super::*;
use crate::loss::Cause;
use crate::recording::{Coverage, Flight, FlightLimits, Snapshots, Timer};

#[derive(Clone, Default)]
struct Kept {
    wanted: usize,
    open: SharedFile,
    written: Arc<Mutex<Vec<Snapshot>>>,
}

#[derive(Clone, Debug, PartialEq)]
struct Snapshot {
    reason: String,
    times: std::ops::RangeInclusive<u64>,
    before: u64,
    capped: bool,
}

impl Kept {
    fn all(&self) -> Vec<Snapshot> {
        self.written.lock().unwrap().clone()
    }
}

impl Snapshots for Kept {
    fn wants_more(&self) -> bool {
        self.all().len() < self.wanted
    }

    fn create(&mut self) -> io::Result<Box<dyn Write>> {
        self.open.0.lock().unwrap().clear();
        Ok(Box::new(self.open.clone()))
    }

    fn written(&mut self, coverage: &Coverage) {
        let replayed = self.open.replay();
        let times = replayed.times();
        let range = times[0]..=times[times.len() - 1];
        assert!(times.iter().copied().eq(range.clone()) && replayed.faults.is_empty());
        assert_eq!(replayed.summary.unwrap().events[0].emitted, times.len() as u64);
        let (reason, before) = (coverage.reason.clone(), coverage.before.as_nanos() as u64);
        let snapshot = Snapshot { reason, times: range, before, capped: coverage.capped };
        self.written.lock().unwrap().push(snapshot);
    }
}

/// A window of 50,000 ns and a tail of 100, on a clock that reads 0 and then 60,000.
fn flight(max_bytes: usize, wanted: usize, triggers: &'static [u64]) -> (Flight<Kept>, Kept) {
    let (window, tail) = (Duration::from_nanos(50_000), Duration::from_nanos(100));
    let kept = Kept { wanted, ..Kept::default() };
    let clock = std::cell::Cell::new(0);
    let flight = Flight::new(
        &catalog(),
        FlightLimits { window, tail, max_bytes },
        Box::new(|record| triggers.contains(&record.header.ts).then(|| "match".into())),
        kept.clone(),
        move || clock.replace(60_000),
    );
    (flight, kept)
}

#[test]
fn each_trigger_gets_its_window_and_tail() {
    let (mut flight, kept) = flight(1 << 20, 2, &[10, 50, 120_000, 130_000]);
    flight.write(&calls(0..140_000)).unwrap();
    flight.finish(&Summary::default()).unwrap();
    let snapshot =
        |times, before| Snapshot { reason: "match".into(), times, before, capped: false };
    assert_eq!(kept.all(), [snapshot(0..=110, 10), snapshot(70_000..=120_100, 50_000)]);
}

#[test]
fn the_memory_cap_shortens_the_window_and_spares_the_trigger() {
    let (mut flight, kept) = flight(1, 1, &[80_000]);
    flight.write(&calls(0..90_000)).unwrap();
    let snapshot = &kept.all()[0];
    assert!(snapshot.capped && snapshot.times.contains(&80_000));
    assert_eq!(snapshot.before, 80_000 - (snapshot.times.start() - 1));
}

#[test]
fn a_request_is_served_though_the_stream_is_quiet() {
    let (flight, kept) = flight(1 << 20, 1, &[]);
    let mut sink = Timer::new(flight).unwrap();
    sink.write(&calls(9_000..11_000)).unwrap();
    sink.remote().tell(|flight| flight.trigger_now("request"));
    wait_until(|| !kept.wants_more());
    assert_eq!(kept.all()[0].times, 10_000..=10_999);
}

#[test]
fn a_snapshot_has_the_counts_of_its_own_gaps() {
    let (mut flight, kept) = flight(1 << 20, 1, &[100_000]);
    for start in (0..120_000).step_by(10_000) {
        let (ts, mut records) = (start + 9_999, calls(start..start + 10_000).records.to_vec());
        for cause in [Cause::RingFull, Cause::Skipped] {
            Gap { from: ts, ts, cpu: None, event: HOLED, count: Some(3), cause }
                .write(&mut records);
        }
        flight.write(&Block { records: records.into(), ..Block::default() }).unwrap();
    }
    let counts = &kept.open.replay().summary.unwrap().events[usize::from(HOLED)];
    assert_eq!((counts.hits, counts.lost[&Cause::RingFull], counts.skipped), (15, 15, Some(15)));
}
