//! Collects every CPU's records in rounds, proves a watermark, and sleeps when nothing happens.

pub mod cpu;
pub mod rings;
mod round;
mod stopper;
#[cfg(test)]
mod tests;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aya::maps::{Map, MapData, RingBuf};
use rustix::event::epoll;
use rustix::io::Errno;
use tripline_stream::loss::{Cause, Gap};

use self::cpu::{CpuReader, Deliver};
use self::rings::Rings;
use self::round::{Round, RoundReader};
pub use self::stopper::Stopper;
use super::clock::Clock;
use super::loss::LossMonitor;
use super::maintenance::Maintenance;
use super::{Capture, Error};
use crate::host::cpus;
use crate::host::cpus::hotplug::HotplugMonitor;
use crate::sys::task;

/// The most bytes that one turn reads from a ring. It is small enough that the records are still in
/// the cache when they are formatted.
const MAX_SLICE: usize = 256 << 10;

/// Marks the one wakeup whose source matters.
const ANNOUNCEMENT: u64 = 1;

pub struct Collector {
    reader: RoundReader,
    maintenance: Maintenance,
    pub clock: Clock,
    pub stopper: Stopper,
    rings: Rings,
    /// What a program writes to in order to wake the collector.
    doorbell: RingBuf<MapData>,
    /// An epoll instance with everything that ends a wait.
    wakeups: OwnedFd,
    arrivals: HotplugMonitor,
    /// Whether the last wait ended at a uevent, which may be that of a CPU.
    has_announcement: bool,
    /// Since when nothing was armed, if an earlier capture is continued. The first round marks it.
    pub blind_since: Option<u64>,
}

impl Capture {
    /// Maps the rings and opens the gate. Every event must be attached first.
    pub fn start(
        &mut self,
        ring_size: Option<usize>,
        queue_size: usize,
    ) -> Result<Collector, Error> {
        self.kernel.forget_types();
        let arrivals = HotplugMonitor::listen();
        let (possible, online) = (cpus::possible()?, cpus::online()?);
        let chosen = self.scope.cpus.as_ref().unwrap_or(&possible);
        if let Some(&cpu) = chosen.iter().find(|cpu| !possible.contains(cpu)) {
            return Err(Error::NoCpu { cpu, possible: cpus::format_list(&possible) });
        }
        // A span may end on any CPU.
        let wanted = if self.settings.aggregation.spans == 0 { chosen } else { &possible };
        let ringed: Vec<_> = wanted.iter().copied().filter(|cpu| online.contains(cpu)).collect();
        let map = self.object.map("RINGS").try_clone_to_owned()?;
        let expected = cpus::present()?.iter().filter(|cpu| wanted.contains(cpu)).count();
        let (rings, opened) = Rings::open_all(map, &ringed, expected, ring_size)?;
        let barrier = || self.object.instance("tl_barrier", &self.settings, None, None);
        let doorbell = MapData::from_fd(self.object.map("DOORBELL").try_clone_to_owned()?);
        let doorbell = doorbell.and_then(|map| RingBuf::try_from(Map::RingBuf(map)));
        let (shared, clock) = (self.shared.clone(), Clock::new());
        let (events, sources) = (self.events.len() as u16, std::mem::take(&mut self.skip_sources));
        let mut collector = Collector {
            reader: RoundReader {
                cpus: wanted.iter().map(|&cpu| CpuReader::new(cpu, clock.now())).collect(),
                barrier: cfg!(not(target_arch = "x86_64")).then(barrier).transpose()?,
                losses: LossMonitor::new(shared.clone(), events, sources, clock.now()),
                slice: (queue_size / 2 / ringed.len().max(1)).clamp(1, MAX_SLICE) as u64,
                scratch: Vec::new(),
                behind: false,
                shared: shared.clone(),
            },
            maintenance: Maintenance::new(clock.now()),
            stopper: Stopper::new(shared)?,
            rings,
            doorbell: doorbell.map_err(io::Error::other)?,
            wakeups: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?,
            arrivals,
            has_announcement: false,
            blind_since: None,
            clock,
        };
        wake_on(&collector.wakeups, collector.doorbell.as_fd())?;
        wake_on(&collector.wakeups, collector.stopper.wakeup())?;
        if let Some(socket) = &collector.arrivals.socket {
            let (data, flags) = (epoll::EventData::new_u64(ANNOUNCEMENT), epoll::EventFlags::IN);
            epoll::add(&collector.wakeups, socket, data, flags).map_err(io::Error::from)?;
        }
        let with_rings =
            collector.reader.cpus.iter_mut().filter(|cpu| ringed.contains(&cpu.number));
        for (cpu, ring) in with_rings.zip(opened) {
            wake_on(&collector.wakeups, cpu.install(ring))?;
        }
        wanted.iter().for_each(|&cpu| self.shared.cpu(cpu).open_for_ends.store(1, SeqCst));
        chosen.iter().for_each(|&cpu| self.shared.cpu(cpu).open.store(1, SeqCst));
        Ok(collector)
    }
}

fn wake_on(epoll: &OwnedFd, source: BorrowedFd) -> io::Result<()> {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    Ok(epoll::add(epoll, source, epoll::EventData::new_u64(0), flags)?)
}

/// A CPU that has been offline has a dead ring or none. One that cannot get a new one may be going
/// offline again, and its next loss is the time to retry.
fn replace_dead_rings(
    readers: &mut [CpuReader],
    rings: &Rings,
    wakeups: &OwnedFd,
    deliver: &mut Deliver,
) {
    let online = cpus::online().unwrap_or_default();
    for cpu in readers.iter_mut().filter(|cpu| online.binary_search(&cpu.number).is_ok()) {
        if cpu.has_live_ring() {
            continue;
        }
        // In this order, so that nothing is sent to the old ring after its last reading.
        let opened = rings.open(cpu.number);
        cpu.read_ring(u64::MAX, deliver);
        if let Err(error) = opened.and_then(|ring| Ok(wake_on(wakeups, cpu.install(ring))?)) {
            log::debug!("CPU {} has no ring yet: {error}", cpu.number);
        }
    }
}

impl Collector {
    /// Takes over the maintenance of the capture's watchpoints, sampled events and probes.
    pub fn maintain(&mut self, capture: &mut Capture) {
        self.maintenance.watchpoints.append(&mut capture.watchpoints);
        self.maintenance.sampled.append(&mut capture.sampled);
        self.maintenance.probes.append(&mut capture.probes);
    }

    /// Runs a round, as [`RoundReader::run`] describes, and then the events' maintenance.
    pub fn round(&mut self, short_of_room: bool, deliver: &mut Deliver) -> Round {
        let is_last = self.stopper.is_stopped();
        let cpu_arrived = std::mem::take(&mut self.has_announcement) && self.arrivals.take();
        let mend_rings = |readers: &mut [CpuReader], lacks_ring, deliver: &mut Deliver| {
            if cpu_arrived || lacks_ring {
                replace_dead_rings(readers, &self.rings, &self.wakeups, deliver);
            }
        };
        let round = self.reader.run(self.clock.now(), short_of_room, is_last, deliver, mend_rings);
        // These gaps may begin before the watermark, so nothing can mark their start.
        let mut gaps =
            self.maintenance.tend(&self.reader.shared, &self.clock, cpu_arrived, is_last);
        if let Some(from) = self.blind_since.take() {
            let (ts, cause) = (self.clock.now(), Cause::Disarmed);
            let blind = |event| Gap { from, ts, cpu: None, event, count: None, cause };
            gaps.extend((0..self.reader.losses.events).map(blind));
        }
        for gap in gaps {
            self.reader.scratch.clear();
            gap.write(&mut self.reader.scratch);
            deliver(u32::MAX, &self.reader.scratch);
        }
        round
    }

    /// Waits for a well-filled ring or a stop, at most this long.
    pub fn pause(&mut self, longest: Duration) {
        let mut events = [const { MaybeUninit::uninit() }; 8];
        match epoll::wait(&self.wakeups, &mut events, longest.try_into().ok().as_ref()) {
            Ok((ready, _)) => {
                self.has_announcement |= ready.iter().any(|event| event.data.u64() == ANNOUNCEMENT);
            }
            Err(Errno::INTR) => {}
            Err(_) => std::thread::sleep(longest),
        }
    }

    /// Whether a probed file has been replaced by one that only a new capture could probe.
    pub fn is_outdated(&self) -> bool {
        self.maintenance.probes.iter().any(|probe| probe.is_outdated())
    }

    /// Like [`Self::pause`], but the next record ends it too. Returns false, at once, if a writer
    /// is at work or has been since the last round.
    pub async fn sleep(&mut self, longest: Duration) -> bool {
        let RoundReader { shared, cpus, barrier, .. } = &self.reader;
        let words = |cpu: &CpuReader| shared.cpu(cpu.number);
        cpus.iter().for_each(|cpu| words(cpu).armed.store(1, SeqCst));
        let barrier = barrier.as_ref().map(AsFd::as_fd);
        let quiet = cpus.iter().all(|cpu| {
            // In this order: a writer stores its news before it lowers the depth.
            cpu.synchronized_depth(shared, barrier) == Some(0) && words(cpu).news.load(SeqCst) == 0
        });
        if quiet {
            let due = self.maintenance.next_due().map(|due| due.saturating_sub(self.clock.now()));
            let time = due.map_or(longest, |due| longest.min(Duration::from_nanos(due)));
            let rest = task::stand_by(self.wakeups.as_fd(), time).await;
            self.pause(rest);
        }
        let RoundReader { shared, cpus, .. } = &self.reader;
        cpus.iter().for_each(|cpu| shared.cpu(cpu.number).armed.store(0, SeqCst));
        while self.doorbell.next().is_some() {}
        quiet
    }

    /// By event: the hits for which the kernel ran no program, and that may have been in scope.
    pub fn skipped(&self) -> Vec<Option<u64>> {
        let mut skipped = self.reader.losses.skipped();
        self.maintenance.add_skipped(&mut skipped);
        skipped
    }
}
