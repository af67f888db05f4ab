//! Collects every CPU's records in rounds, proves a watermark, and sleeps when nothing happens.

pub mod cpu;
pub mod rings;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;

use aya::maps::{Map, MapData, RingBuf};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::io::Errno;
use tripline_stream::loss::{Cause, EventCounts, Gap};

use self::cpu::{Cpu, Deliver, Progress, Turn};
use self::rings::Rings;
use super::clock::Clock;
use super::loader::shared::Shared;
use super::loss::LossAccount;
use super::maintenance::Maintenance;
use super::{Capture, Error};
use crate::host::cpus;
use crate::host::hotplug::{Arrivals, Life};
use crate::sys::task;

/// The clock can differ between CPUs by nanoseconds, and its reading is not ordered with memory.
pub const CLOCK_MARGIN: u64 = 1000;

/// Small enough that a turn's records are still in the cache when they are formatted.
const MAX_SLICE: usize = 256 << 10;

/// Marks the one wakeup whose source matters.
const ANNOUNCEMENT: u64 = 1;

pub struct Round {
    /// No record older than this is still to come.
    pub watermark: u64,
    pub held_by: u32,
    /// A ring has more to read at once.
    pub behind: bool,
    /// Something happened, or is happening, that is worth another round soon.
    pub active: bool,
    /// A writer that has not finished keeps the watermark where it was.
    pub stuck: bool,
}

/// Closes the gate from another thread, and wakes the collector.
#[derive(Clone)]
pub struct Stopper(Arc<Stop>);

struct Stop {
    shared: Arc<Shared>,
    /// When the gate was closed, or zero.
    closed_at: AtomicU64,
    clock: Clock,
    requested: AtomicBool,
    wakeup: OwnedFd,
}

impl Stopper {
    pub fn stop(&self) {
        let Stop { shared, closed_at, clock, requested, wakeup } = &*self.0;
        let _ = closed_at.compare_exchange(0, clock.now(), SeqCst, SeqCst);
        for cpu in (0..shared.possible_cpus).map(|cpu| shared.cpu(cpu)) {
            [cpu.open, cpu.open_for_ends].iter().for_each(|gate| gate.store(0, SeqCst));
        }
        requested.store(true, SeqCst);
        let _ = rustix::io::write(wakeup, &1u64.to_ne_bytes());
    }

    pub fn closed_at(&self) -> u64 {
        self.0.closed_at.load(SeqCst)
    }

    /// A round that starts after this is true, and settles every CPU, is the last one needed.
    pub fn is_stopped(&self) -> bool {
        self.0.requested.load(SeqCst)
    }
}

pub struct Collector {
    shared: Arc<Shared>,
    cpus: Vec<Cpu>,
    ledger: LossAccount,
    maintenance: Maintenance,
    pub clock: Clock,
    pub stopper: Stopper,
    rings: Rings,
    slice: u64,
    barrier: Option<OwnedFd>,
    doorbell: RingBuf<MapData>,
    wakeups: OwnedFd,
    arrivals: Arrivals,
    /// The last wait ended at an announcement of some device.
    has_announcement: bool,
    scratch: Vec<u8>,
    /// Since when nothing was armed, if an earlier capture is continued. The first round marks it.
    pub blind_since: Option<u64>,
    /// The last round left a ring with a backlog.
    behind: bool,
}

impl Capture {
    /// Maps the rings and opens the gate. Every event must be attached first.
    pub fn start(
        &mut self,
        ring_size: Option<usize>,
        queue_size: usize,
    ) -> Result<Collector, Error> {
        self.kernel.forget_types();
        let arrivals = Arrivals::listen();
        let (possible, online) = (cpus::possible()?, cpus::online()?);
        let chosen = self.scope.cpus.as_ref().unwrap_or(&possible);
        if let Some(&cpu) = chosen.iter().find(|cpu| !possible.contains(cpu)) {
            return Err(Error::NoCpu { cpu, possible: cpus::format_list(&possible) });
        }
        // A span may end on any CPU.
        let wanted = if self.settings.budget.spans == 0 { chosen } else { &possible };
        let ringed: Vec<_> = wanted.iter().copied().filter(|cpu| online.contains(cpu)).collect();
        let map = self.object.map("RINGS").try_clone_to_owned()?;
        let expected = cpus::present()?.iter().filter(|cpu| wanted.contains(cpu)).count();
        let (rings, opened) = Rings::open_all(map, &ringed, expected, ring_size)?;
        let barrier = || self.object.instance("tl_barrier", &self.settings, None, None);
        let doorbell = MapData::from_fd(self.object.map("DOORBELL").try_clone_to_owned()?);
        let doorbell = doorbell.and_then(|map| RingBuf::try_from(Map::RingBuf(map)));
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?;
        let (shared, clock) = (self.shared.clone(), Clock::new());
        let mut collector = Collector {
            cpus: wanted.iter().map(|&cpu| Cpu::new(cpu, clock.now())).collect(),
            barrier: cfg!(not(target_arch = "x86_64")).then(barrier).transpose()?,
            ledger: LossAccount::new(shared.clone(), 0, Vec::new(), 0),
            maintenance: Maintenance::new(clock.now()),
            stopper: Stopper(Arc::new(Stop {
                shared: shared.clone(),
                closed_at: 0.into(),
                clock: Clock::new(),
                requested: false.into(),
                wakeup,
            })),
            rings,
            slice: (queue_size / 2 / ringed.len().max(1)).clamp(1, MAX_SLICE) as u64,
            doorbell: doorbell.map_err(io::Error::other)?,
            wakeups: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?,
            arrivals,
            has_announcement: false,
            scratch: Vec::new(),
            blind_since: None,
            behind: false,
            shared,
            clock,
        };
        wake_on(&collector.wakeups, collector.doorbell.as_fd())?;
        wake_on(&collector.wakeups, collector.stopper.0.wakeup.as_fd())?;
        if let Some(socket) = &collector.arrivals.socket {
            let (data, flags) = (epoll::EventData::new_u64(ANNOUNCEMENT), epoll::EventFlags::IN);
            epoll::add(&collector.wakeups, socket, data, flags).map_err(io::Error::from)?;
        }
        let with_rings = collector.cpus.iter_mut().filter(|cpu| ringed.contains(&cpu.number));
        for (cpu, ring) in with_rings.zip(opened) {
            wake_on(&collector.wakeups, cpu.ring.insert(ring).event.as_fd())?;
        }
        let (events, sources) = (self.events.len() as u16, std::mem::take(&mut self.skip_sources));
        collector.ledger =
            LossAccount::new(self.shared.clone(), events, sources, collector.clock.now());
        wanted.iter().for_each(|&cpu| self.shared.cpu(cpu).open_for_ends.store(1, SeqCst));
        chosen.iter().for_each(|&cpu| self.shared.cpu(cpu).open.store(1, SeqCst));
        Ok(collector)
    }
}

fn wake_on(epoll: &OwnedFd, source: BorrowedFd) -> io::Result<()> {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    Ok(epoll::add(epoll, source, epoll::EventData::new_u64(0), flags)?)
}

impl Collector {
    /// Takes over the care of the capture's watches and sampled events.
    pub fn keep(&mut self, capture: &mut Capture) {
        self.maintenance.kept.append(&mut capture.kept);
        self.maintenance.probes.append(&mut capture.probes);
    }

    /// Delivers what has arrived, gaps included. While a ring has a backlog, or the caller is
    /// short of room, only the CPUs that hold the watermark back are read: anything else would
    /// just wait in memory.
    pub fn round(&mut self, short_of_room: bool, deliver: &mut Deliver) -> Round {
        let is_last = self.stopper.is_stopped();
        let now = self.clock.now() - CLOCK_MARGIN;
        fence(SeqCst);
        let (before, _) = self.least_proved();
        let laggards_only = self.behind || short_of_room;
        let (mut worst, mut active) = (Progress::Settled, laggards_only);
        let mut gaps = Vec::new();
        for cpu in self.cpus.iter_mut().filter(|cpu| !laggards_only || cpu.proved == before) {
            let news = self.shared.cpu(cpu.number).news;
            active |= news.load(SeqCst) != 0 && news.swap(0, SeqCst) != 0;
            let (since, barrier) = (cpu.proved, self.barrier.as_ref().map(AsFd::as_fd));
            let (shared, slice, batch) = (&*self.shared, self.slice, &mut self.scratch);
            let progress = cpu.collect(&mut Turn { shared, now, slice, barrier, batch }, deliver);
            worst = if progress > worst { progress } else { worst };
            self.ledger.find_losses(cpu.number, since, &mut |gap| gaps.push(gap));
        }
        self.ledger.find_skips(now, is_last || short_of_room, &mut |gap| gaps.push(gap));
        let cpu_arrived = std::mem::take(&mut self.has_announcement) && self.arrivals.take();
        if cpu_arrived || gaps.iter().any(|gap| gap.cause == Cause::CpuOffline) {
            self.replace_dead_rings(deliver);
        }
        for gap in gaps {
            self.mark(gap, deliver);
        }
        // These may begin before the watermark, so nothing can mark their start.
        let mut gaps =
            self.maintenance.tend(&self.shared, || self.clock.now(), cpu_arrived, is_last);
        if let Some(from) = self.blind_since.take() {
            let (ts, cause) = (self.clock.now(), Cause::Disarmed);
            let blind = |event| Gap { from, ts, cpu: None, event, count: None, cause };
            gaps.extend((0..self.ledger.counts().len() as u16).map(blind));
        }
        for gap in gaps {
            self.scratch.clear();
            gap.write(&mut self.scratch);
            deliver(u32::MAX, &self.scratch);
        }
        let (proved, held_by) = self.least_proved();
        self.behind = worst == Progress::Behind;
        Round {
            watermark: proved.min(self.ledger.skips_polled),
            held_by,
            behind: self.behind || laggards_only && proved > before,
            active: active || proved < now,
            stuck: proved == before,
        }
    }

    fn least_proved(&self) -> (u64, u32) {
        self.cpus.iter().map(|cpu| (cpu.proved, cpu.number)).min().unwrap_or((u64::MAX, 0))
    }

    fn mark(&mut self, gap: Gap, deliver: &mut Deliver) {
        self.scratch.clear();
        gap.write_ahead(&mut self.scratch);
        gap.write(&mut self.scratch);
        deliver(gap.cpu.unwrap_or(u32::MAX), &self.scratch);
    }

    /// A CPU that has been offline has a dead ring or none. One that cannot get a new one may be
    /// going offline again, and its next loss is the time to retry.
    fn replace_dead_rings(&mut self, deliver: &mut Deliver) {
        let online = cpus::online().unwrap_or_default();
        for cpu in self.cpus.iter_mut().filter(|cpu| online.binary_search(&cpu.number).is_ok()) {
            if cpu.ring.as_ref().is_some_and(|it| it.life == Life::of(cpu.number)) {
                continue;
            }
            // In this order, so that nothing is sent to the old ring after its last reading.
            let opened = self.rings.open(cpu.number);
            cpu.read_ring(u64::MAX, deliver);
            let keep = |ring| Ok(wake_on(&self.wakeups, cpu.ring.insert(ring).event.as_fd())?);
            if let Err(error) = opened.and_then(keep) {
                log::debug!("CPU {} has no ring yet: {error}", cpu.number);
            }
        }
    }

    /// Waits for a well-filled ring or a stop, at most this long.
    pub fn pause(&mut self, longest: Duration) {
        let mut events = [const { MaybeUninit::uninit() }; 8];
        match epoll::wait(&self.wakeups, &mut events, longest.try_into().ok().as_ref()) {
            Ok((ready, _)) => {
                self.has_announcement |= ready.iter().any(|it| it.data.u64() == ANNOUNCEMENT);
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
        let words = |cpu: &Cpu| self.shared.cpu(cpu.number);
        self.cpus.iter().for_each(|cpu| words(cpu).armed.store(1, SeqCst));
        let barrier = self.barrier.as_ref().map(AsFd::as_fd);
        let quiet = self.cpus.iter().all(|cpu| {
            // In this order: a writer stores its news before it lowers the depth.
            cpu.settled_depth(&self.shared, barrier) == Some(0) && words(cpu).news.load(SeqCst) == 0
        });
        if quiet {
            let due = self.maintenance.next_due().map(|due| due.saturating_sub(self.clock.now()));
            let time = due.map_or(longest, |due| longest.min(Duration::from_nanos(due)));
            let rest = task::stand_by(self.wakeups.as_fd(), time).await;
            self.pause(rest);
        }
        self.cpus.iter().for_each(|cpu| self.shared.cpu(cpu.number).armed.store(0, SeqCst));
        while self.doorbell.next().is_some() {}
        quiet
    }

    /// The kernel's side of the books: all but `emitted`.
    pub fn counts(&self) -> Vec<EventCounts> {
        let mut counts = self.ledger.counts();
        self.maintenance.settle(&mut counts);
        counts
    }
}
