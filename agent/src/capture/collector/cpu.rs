//! The reader's half of the protocol in `docs/ordering.md`, for one CPU.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use rustix::io::Errno;

use super::rings::OpenRing;
use crate::capture::shared::SharedMaps;
use crate::host::cpus::hotplug::OnlinePeriod;
use crate::perf::{Event, abi};
use crate::sys::bpf;
use crate::sys::ring::Ring;

/// The clock can differ between CPUs by nanoseconds, and its reading is not ordered with memory.
pub const CLOCK_MARGIN: u64 = 1000;

/// A writer stays for tens of nanoseconds, unless it has been interrupted or preempted.
const CLAIM_ATTEMPTS: usize = 200;

/// Takes one CPU's records, and returns the time of the last.
pub type Deliver<'a> = dyn FnMut(u32, &[u8]) -> Option<u64> + 'a;

#[derive(Clone, Copy, PartialEq)]
pub enum TurnOutcome {
    /// Everything from before the round has been delivered.
    Complete,
    /// A writer was at work throughout.
    Held,
    /// The ring holds more than one turn's worth.
    Behind,
}

/// What a round gives each CPU's turn.
pub struct Turn<'a> {
    pub shared: &'a SharedMaps,
    /// No writer that starts from now on can read an earlier time than this.
    pub now: u64,
    /// How many bytes of a ring to read.
    pub slice: u64,
    /// Where a writer's atomic add is no memory barrier: a program to run on its CPU for one.
    pub barrier: Option<BorrowedFd<'a>>,
    pub batch: &'a mut Vec<u8>,
}

pub struct CpuReader {
    pub number: u32,
    /// No record older than this is still to come.
    pub proved: u64,
    /// An offline CPU has no ring.
    pub ring: Option<Ring>,
    /// The ring's perf event, and the period online of the CPU that it belongs to.
    event: Option<(Event, OnlinePeriod)>,
}

impl CpuReader {
    pub fn new(number: u32, start: u64) -> Self {
        Self { number, proved: start, ring: None, event: None }
    }

    /// Replaces the ring. Returns a descriptor that is readable when the new one is well filled.
    pub fn install(&mut self, OpenRing { ring, event, life }: OpenRing) -> BorrowedFd<'_> {
        self.ring = Some(ring);
        self.event.insert((event, life)).0.as_fd()
    }

    /// Whether it has a ring that was opened since the CPU last came online.
    pub fn has_live_ring(&self) -> bool {
        self.event.as_ref().is_some_and(|(_, life)| *life == OnlinePeriod::of(self.number))
    }

    fn head(&self) -> u64 {
        self.ring.as_ref().map_or(0, Ring::head)
    }

    pub fn collect(&mut self, turn: &mut Turn, deliver: &mut Deliver) -> TurnOutcome {
        let end_of_turn = self.ring.as_ref().map_or(0, Ring::tail) + turn.slice;
        if self.head() > end_of_turn {
            self.read_ring(end_of_turn, deliver);
            return TurnOutcome::Behind;
        }
        let words = turn.shared.cpu(self.number);
        // In this order: a writer stores the length before it lowers the depth.
        let is_idle = || words.depth.load(SeqCst) == 0 && words.batch_len.load(SeqCst) == 0;
        if turn.barrier.is_none() && is_idle() {
            self.read_ring(self.head(), deliver);
        } else if self.claim(turn) {
            let older = self.head();
            turn.batch.clear();
            turn.shared.copy_batch(self.number, words.batch_len.load(Acquire) as usize, turn.batch);
            words.batch_len.store(0, Relaxed);
            words.depth.fetch_sub(1, SeqCst);
            self.read_ring(older, deliver);
            deliver(self.number, turn.batch);
        } else {
            self.read_ring(self.head(), deliver);
            return TurnOutcome::Held;
        }
        self.proved = self.proved.max(turn.now);
        TurnOutcome::Complete
    }

    /// Becomes the CPU's only writer. Those that come meanwhile send their records alone.
    fn claim(&self, turn: &Turn) -> bool {
        let depth = turn.shared.cpu(self.number).depth;
        let claimed = (0..CLAIM_ATTEMPTS).any(|_| {
            std::hint::spin_loop();
            depth.load(Relaxed) == 0 && depth.compare_exchange(0, 1, SeqCst, Relaxed).is_ok()
        });
        // The barrier may bring to light a writer that has read the clock already.
        let is_alone = || self.synchronized_depth(turn.shared, turn.barrier) == Some(1);
        if claimed && turn.barrier.is_some() && !is_alone() {
            depth.fetch_sub(1, SeqCst);
            return false;
        }
        claimed
    }

    /// The depth, with every store of the writers that have left visible. Where leaving is no
    /// barrier only the CPU itself can tell: from afar, the depth may fall before the stores land.
    pub fn synchronized_depth(
        &self,
        shared: &SharedMaps,
        barrier: Option<BorrowedFd>,
    ) -> Option<u64> {
        match barrier.map(|program| bpf::run(program, Some(self.number))) {
            Some(Ok(depth)) => Some(depth.into()),
            Some(Err(error)) if Errno::from_io_error(&error) != Some(Errno::NXIO) => None,
            // An offline CPU has no stores in flight.
            _ => Some(shared.cpu(self.number).depth.load(SeqCst)),
        }
    }

    pub fn read_ring(&mut self, position: u64, deliver: &mut Deliver) {
        let Some(ring) = &mut self.ring else { return };
        ring.read_to(position, |record| {
            // A raw sample is its size, and then what was sent. The kernel's LOST records count
            // attempts to send, so the programs count hits themselves.
            if record.kind == abi::PERF_RECORD_SAMPLE
                && let Some(([_, _, _, _, proof, ..], records)) =
                    record.body.split_first_chunk::<8>()
                && let Some(last) = deliver(self.number, records)
                && *proof != 0
            {
                self.proved = self.proved.max(last.saturating_sub(CLOCK_MARGIN));
            }
        });
    }
}
