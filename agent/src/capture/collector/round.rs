//! One round of collection: reads each CPU's ring and batch, marks its losses, and proves a
//! *watermark*, a time such that no older record is still to come. `docs/ordering.md` has the
//! proof.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use tripline_stream::loss::Cause;

use super::cpu::{CLOCK_MARGIN, CpuReader, Deliver, Turn, TurnOutcome};
use crate::capture::loss::LossMonitor;
use crate::capture::shared::SharedMaps;

pub struct Round {
    /// No record older than this is still to come.
    pub watermark: u64,
    /// The CPU that has proved the least.
    pub held_by: u32,
    /// A ring has more to read at once.
    pub behind: bool,
    /// Something happened, or is happening, that is worth another round soon.
    pub active: bool,
    /// A writer that has not finished keeps the watermark where it was.
    pub stuck: bool,
}

/// All that a round reads and remembers. It needs only memory, so tests can play the kernel's part.
pub struct RoundReader {
    pub shared: Arc<SharedMaps>,
    pub cpus: Vec<CpuReader>,
    pub losses: LossMonitor,
    /// These two are as in [`Turn`].
    pub slice: u64,
    pub barrier: Option<OwnedFd>,
    pub scratch: Vec<u8>,
    /// Whether the last round left a ring with a backlog.
    pub behind: bool,
}

impl RoundReader {
    /// Delivers what has arrived by the time `clock`, gaps included. While a ring has a backlog,
    /// or the caller is short of room, only the CPUs that hold the watermark back are read:
    /// anything else would just wait in memory.
    ///
    /// `mend_rings` runs after the reading, and is told whether a hit was lost for want of a ring.
    pub fn run(
        &mut self,
        clock: u64,
        short_of_room: bool,
        is_last: bool,
        deliver: &mut Deliver,
        mend_rings: impl FnOnce(&mut [CpuReader], bool, &mut Deliver),
    ) -> Round {
        let now = clock - CLOCK_MARGIN;
        fence(SeqCst);
        let (before, _) = self.least_proved();
        let laggards_only = self.behind || short_of_room;
        let (mut behind, mut active, mut gaps) = (false, laggards_only, Vec::new());
        for cpu in self.cpus.iter_mut().filter(|cpu| !laggards_only || cpu.proved == before) {
            let news = self.shared.cpu(cpu.number).news;
            // The load spares an idle CPU's cache line the write.
            active |= news.load(SeqCst) != 0 && news.swap(0, SeqCst) != 0;
            let (since, barrier) = (cpu.proved, self.barrier.as_ref().map(AsFd::as_fd));
            let (shared, slice, batch) = (&*self.shared, self.slice, &mut self.scratch);
            let mut turn = Turn { shared, now, slice, barrier, batch };
            behind |= cpu.collect(&mut turn, deliver) == TurnOutcome::Behind;
            self.losses.find_losses(cpu.number, since, &mut |gap| gaps.push(gap));
        }
        self.losses.find_skips(now, is_last || short_of_room, &mut |gap| gaps.push(gap));
        mend_rings(&mut self.cpus, gaps.iter().any(|gap| gap.cause == Cause::CpuOffline), deliver);
        for gap in gaps {
            self.scratch.clear();
            gap.write_ahead(&mut self.scratch);
            gap.write(&mut self.scratch);
            deliver(gap.cpu.unwrap_or(u32::MAX), &self.scratch);
        }
        let (proved, held_by) = self.least_proved();
        self.behind = behind;
        Round {
            watermark: proved.min(self.losses.skips_polled),
            held_by,
            behind: behind || laggards_only && proved > before,
            active: active || proved < now,
            stuck: proved == before,
        }
    }

    /// The earliest time that any CPU has proved, and that CPU.
    fn least_proved(&self) -> (u64, u32) {
        self.cpus.iter().map(|cpu| (cpu.proved, cpu.number)).min().unwrap_or((u64::MAX, 0))
    }
}
