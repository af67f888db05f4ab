//! The reader's half of the protocol in `docs/ordering.md`, for one CPU.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use rustix::io::Errno;

use super::Error;
use super::shared::Shared;
use crate::model::spec::Rate;
use crate::open::{self, Event, Request, Target, abi};
use crate::sys::bpf;
use crate::sys::ring::Ring;

/// A writer stays for tens of nanoseconds, unless it has been interrupted or preempted.
const CLAIM_ATTEMPTS: usize = 200;

/// Takes one CPU's records, and returns the time of the last.
pub type Deliver<'a> = dyn FnMut(u32, &[u8]) -> Option<u64> + 'a;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Progress {
    /// Everything from before the round has been delivered.
    Settled,
    /// A writer was at work throughout.
    Held,
    /// The ring holds more than one turn's worth.
    Behind,
}

/// What a round gives each CPU's turn.
pub struct Turn<'a> {
    pub shared: &'a Shared,
    /// No writer that starts from now on can read an earlier time than this.
    pub now: u64,
    /// How many bytes of a ring to read.
    pub slice: u64,
    /// Where a writer's atomic add is no memory barrier: a program to run on its CPU for one.
    pub barrier: Option<BorrowedFd<'a>>,
    pub batch: &'a mut Vec<u8>,
}

pub struct Cpu {
    pub number: u32,
    /// No record older than this is still to come.
    pub proved: u64,
    /// When its ring was last replaced.
    pub reopened: u64,
    /// An offline CPU has none.
    ring: Option<(Ring, Event)>,
}

impl Cpu {
    pub fn new(number: u32, start: u64) -> Self {
        Self { number, proved: start, reopened: 0, ring: None }
    }

    /// Gives the programs a new ring. Any old one must be empty, and dead since a hotplug.
    pub fn open_ring(&mut self, rings: BorrowedFd, size: usize) -> Result<BorrowedFd<'_>, Error> {
        let cpu = self.number;
        let request =
            Request::software(format!("the ring of CPU {cpu}"), abi::PERF_COUNT_SW_BPF_OUTPUT)
                .on(Target::Everything, Some(cpu))
                .rate(Rate::Period(1))
                .with(|attr| {
                    attr.sample_type = abi::PERF_SAMPLE_RAW.into();
                    attr.set_disabled(0);
                    attr.set_watermark(1);
                    attr.wakeup_watermark = (size / 8) as u32;
                });
        self.ring = None;
        let event = open::open(&request)?;
        let ring =
            Ring::map(event.as_fd(), size).map_err(|source| Error::Ring { cpu, size, source })?;
        bpf::set_element(rings, cpu, &event.as_fd().as_raw_fd().to_ne_bytes())?;
        Ok(self.ring.insert((ring, event)).1.as_fd())
    }

    fn backlog(&self) -> u64 {
        self.ring.as_ref().map_or(0, |(ring, _)| ring.head() - ring.tail())
    }

    pub fn collect(&mut self, turn: &mut Turn, deliver: &mut Deliver) -> Progress {
        let head = |cpu: &Self| cpu.ring.as_ref().map_or(0, |(ring, _)| ring.head());
        if self.backlog() > turn.slice {
            let tail = self.ring.as_ref().map_or(0, |(ring, _)| ring.tail());
            self.read_ring(tail + turn.slice, deliver);
            return Progress::Behind;
        }
        let words = turn.shared.cpu(self.number);
        // In this order: a writer stores the length before it lowers the depth.
        let is_idle = || words.depth.load(SeqCst) == 0 && words.batch_len.load(SeqCst) == 0;
        if turn.barrier.is_none() && is_idle() {
            self.read_ring(head(self), deliver);
        } else if self.claim(turn) {
            let older = head(self);
            turn.batch.clear();
            turn.shared.copy_batch(self.number, words.batch_len.load(Acquire) as usize, turn.batch);
            words.batch_len.store(0, Relaxed);
            words.depth.fetch_sub(1, SeqCst);
            self.read_ring(older, deliver);
            deliver(self.number, turn.batch);
        } else {
            self.read_ring(head(self), deliver);
            return Progress::Held;
        }
        self.proved = self.proved.max(turn.now);
        Progress::Settled
    }

    /// Becomes the CPU's only writer. Those that come meanwhile send their records alone.
    fn claim(&self, turn: &Turn) -> bool {
        let depth = turn.shared.cpu(self.number).depth;
        let claimed = (0..CLAIM_ATTEMPTS).any(|_| {
            std::hint::spin_loop();
            depth.load(Relaxed) == 0 && depth.compare_exchange(0, 1, SeqCst, Relaxed).is_ok()
        });
        // The barrier may bring to light a writer that has read the clock already.
        let is_alone = || self.fence(turn.barrier) && depth.load(SeqCst) == 1;
        if claimed && turn.barrier.is_some() && !is_alone() {
            depth.fetch_sub(1, SeqCst);
            return false;
        }
        claimed
    }

    /// Makes what this CPU has stored so far visible, and says whether that worked.
    pub fn fence(&self, barrier: Option<BorrowedFd>) -> bool {
        let error = barrier.and_then(|program| bpf::run_on_cpu(program, self.number).err());
        // An offline CPU has no stores in flight.
        error.is_none_or(|error| Errno::from_io_error(&error) == Some(Errno::NXIO))
    }

    pub fn read_ring(&mut self, position: u64, deliver: &mut Deliver) {
        let Some((ring, _)) = &mut self.ring else { return };
        ring.read_to(position, |record| {
            // A raw sample is its size, and then what was sent. The kernel's LOST records count
            // attempts to send, so the programs count hits themselves.
            if record.kind == abi::PERF_RECORD_SAMPLE
                && let Some(([_, _, _, _, proof, ..], records)) =
                    record.body.split_first_chunk::<8>()
                && let Some(last) = deliver(self.number, records)
                && *proof != 0
            {
                self.proved = self.proved.max(last.saturating_sub(super::collector::CLOCK_MARGIN));
            }
        });
    }
}
