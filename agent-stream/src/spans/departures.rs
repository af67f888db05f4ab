//! The threads that have exited or run a new program, and so cannot finish their spans.

use std::collections::VecDeque;

use foldhash::HashMap;
use smallvec::SmallVec;
use tripline_common::record::Header;

/// A thread has events for a moment after its exit is traced, and one of them may end a span.
const GRACE: u64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum DepartureKind {
    Exit { tid: u32 },
    Exec { pid: u32 },
}

/// The exits and execs that have not been acted on, oldest first.
#[derive(Default)]
pub struct Departures(VecDeque<(u64, DepartureKind)>);

/// Some departures, with each one's times in order.
#[derive(Default)]
pub struct Departed(HashMap<DepartureKind, SmallVec<[u64; 1]>>);

impl Departures {
    pub fn note(&mut self, header: &Header, is_exec: bool) {
        let &Header { ts, tid, pid, .. } = header;
        let departure =
            if is_exec { DepartureKind::Exec { pid } } else { DepartureKind::Exit { tid } };
        self.0.push_back((ts, departure));
    }

    /// Takes those that are past their grace, in batches, since each batch scans every open span.
    #[inline]
    pub fn take_due(&mut self, now: u64) -> Option<Departed> {
        let &(oldest, _) = self.0.front()?;
        (now.saturating_sub(oldest) > 2 * GRACE).then(|| self.take_until(now - GRACE))
    }

    pub fn take_until(&mut self, until: u64) -> Departed {
        let (count, mut departed) =
            (self.0.partition_point(|&(ts, _)| ts <= until), Departed::default());
        for (ts, departure) in self.0.drain(..count) {
            departed.0.entry(departure).or_default().push(ts);
        }
        departed
    }
}

impl Departed {
    /// Returns when a start's thread left it behind. An exec counts only for a function's call.
    pub fn after(&self, start: &Header, is_call: bool) -> Option<u64> {
        let exec = is_call.then_some(DepartureKind::Exec { pid: start.pid });
        let departures = exec.into_iter().chain([DepartureKind::Exit { tid: start.tid }]);
        let times = departures.filter_map(|departure| self.0.get(&departure)).flatten();
        times.copied().filter(|&ts| ts >= start.ts).min()
    }
}
