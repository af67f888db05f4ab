//! Follows forks, execs and mappings through the kernel's own records, on rings of their own.
//!
//! A thread takes each record as it comes, so that a file is opened while its process still runs.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use rustix::event::epoll;
use tripline_common::record::Header;
use zerocopy::FromBytes;

use super::history::{Change, History, Lookup};
use super::{Layout, Layouts, Origin};
use crate::host::hotplug::Life;
use crate::host::mapped::{self, Mapping};
use crate::host::{cpus, threads};
use crate::model::record::until_nul;
use crate::open::{self, Event, OpenError, Request, Target, abi};
use crate::sys::ring::{PerfRecord, Ring};

/// Room for the longest record. A ring that had less may have lost some without saying so yet.
const MAX_RECORD_LEN: usize = 8192;
/// The wakeup that is not a ring's.
const STOPPED: u64 = 1;
const RING_LEN: usize = 128 << 10;
/// How often to look for CPUs that have come online, while there are hits.
const CPU_CHECK_INTERVAL: u64 = 250_000_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the kernel refused an event")]
    Refused(#[from] OpenError),
    #[error("cannot follow memory mappings")]
    Io(#[from] io::Error),
}

pub struct Sideband {
    shared: Arc<Mutex<Follower>>,
    /// Closing it ends the thread.
    _running: io::PipeWriter,
}

struct Follower {
    sources: BTreeMap<u32, Source>,
    /// An epoll instance that has all the rings.
    wakeups: Arc<OwnedFd>,
    cpus_checked: u64,
    pending: Vec<(u64, Notice)>,
    history: History,
    now: Box<dyn Fn() -> u64 + Send>,
}

/// One CPU's ring.
struct Source {
    life: Life,
    _event: Event,
    ring: Ring,
    /// Nothing was lost before this time.
    complete_until: u64,
}

enum Notice {
    Change(u32, Change),
    LossUntil(u64),
}

fn request() -> Request {
    Request::software("the ring of memory mappings", abi::PERF_COUNT_SW_DUMMY).with(|attr| {
        attr.set_disabled(0);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_task(1);
        attr.set_sample_id_all(1);
        attr.set_use_clockid(1);
        attr.set_watermark(1);
        attr.sample_type = abi::PERF_SAMPLE_TIME.into();
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.wakeup_watermark = 1;
    })
}

impl Sideband {
    /// Follows `pids` and their descendants, or with `None` every process. `now` is the time as
    /// the kernel's records have it.
    pub fn start(
        pids: Option<&[u32]>,
        now: impl Fn() -> u64 + Send + 'static,
    ) -> Result<Self, Error> {
        let wakeups =
            Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?);
        let mut follower = Follower {
            sources: BTreeMap::new(),
            wakeups: wakeups.clone(),
            cpus_checked: now(),
            pending: vec![],
            history: History::new(pids.is_none()),
            now: Box::new(now),
        };
        follower.open_rings(&cpus::online()?)?;
        for pid in pids.map_or_else(every_process, |it| Ok(it.into()))? {
            if let Some(mappings) = mapped::mappings(pid).ok().filter(|it| !it.is_empty()) {
                follower.history.adopt(pid, pid, mappings);
            }
        }
        let ((stopped, running), shared) = (io::pipe()?, Arc::new(Mutex::new(follower)));
        let follower = shared.clone();
        threads::spawn_urgent("tripline-maps", move || follow(&follower, &wakeups, &stopped))?;
        Ok(Self { shared, _running: running })
    }
}

impl Layouts for Sideband {
    fn advance(&mut self, ts: u64) {
        let mut follower = lock(&self.shared);
        follower.check_cpus();
        follower.catch_up();
        follower.history.expire(ts);
    }

    /// A process that is not followed may be in scope all the same, for waking one that is.
    fn of(&mut self, hit @ &Header { pid, tid, ts, .. }: &Header) -> Option<Arc<Layout>> {
        let mut follower = lock(&self.shared);
        match follower.history.at(pid, ts) {
            Lookup::Known(layout) => Some(layout),
            Lookup::Unread if pid != 0 => {
                let mappings = mapped::mappings(tid).unwrap_or_default();
                follower.catch_up();
                if matches!(follower.history.at(pid, ts), Lookup::Unread) {
                    follower.history.adopt(pid, tid, mappings);
                }
                follower.history.of(hit)
            }
            _ => None,
        }
    }
}

fn lock(shared: &Mutex<Follower>) -> MutexGuard<'_, Follower> {
    shared.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn every_process() -> io::Result<Vec<u32>> {
    let entries = std::fs::read_dir("/proc")?.flatten();
    Ok(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect())
}

fn follow(shared: &Mutex<Follower>, wakeups: &OwnedFd, stopped: &io::PipeReader) {
    let _ = epoll::add(wakeups, stopped, epoll::EventData::new_u64(STOPPED), epoll::EventFlags::IN);
    let mut events = Vec::with_capacity(8);
    while !events.drain(..).any(|it: epoll::Event| it.data.u64() == STOPPED) {
        if lock(shared).catch_up() {
            let _ = epoll::wait(wakeups, rustix::buffer::spare_capacity(&mut events), None);
        }
    }
}

impl Follower {
    /// Applies all that had been written when it was called, and tells whether nothing is left.
    ///
    /// A record's causes on other CPUs were written before it was, so a second pass over the rings
    /// has them for every record of the first.
    fn catch_up(&mut self) -> bool {
        self.drain();
        let Some(cut) = self.pending.iter().map(|&(ts, _)| ts).max() else { return true };
        self.drain();
        self.pending.sort_by_key(|&(ts, _)| ts);
        for (ts, notice) in self.pending.drain(..self.pending.partition_point(|it| it.0 <= cut)) {
            match notice {
                Notice::Change(pid, change) => self.history.apply(ts, pid, change),
                Notice::LossUntil(until) => {
                    log::debug!("some memory mappings were missed; frames may lack names");
                    self.history.lose(ts, until);
                }
            }
        }
        self.pending.is_empty()
    }

    fn drain(&mut self) {
        let booted = SystemTime::now() - Duration::from_nanos((self.now)());
        for Source { ring, complete_until, .. } in self.sources.values_mut() {
            let was_full = (ring.head() - ring.tail()) as usize + MAX_RECORD_LEN > RING_LEN;
            ring.read_to(u64::MAX, |PerfRecord { kind, misc, body }| {
                let Some((body, ts)) = body.split_last_chunk() else { return };
                let ts = u64::from_ne_bytes(*ts);
                if kind == abi::PERF_RECORD_LOST {
                    self.pending.push((*complete_until, Notice::LossUntil(ts)));
                }
                let change = parse(kind, misc, body, booted + Duration::from_nanos(ts));
                // Processes outside the agent's PID namespace all have the number 0.
                let change = change.filter(|&(pid, _)| pid != 0);
                self.pending.extend(change.map(|(pid, it)| (ts, Notice::Change(pid, it))));
                *complete_until = ts;
            });
            if was_full {
                let until = (self.now)();
                self.pending
                    .push((std::mem::replace(complete_until, until), Notice::LossUntil(until)));
            }
        }
    }

    fn open_rings(&mut self, cpus: &[u32]) -> Result<(), Error> {
        let (request, places) =
            (request(), cpus.iter().map(|&cpu| (Target::Everything, Some(cpu))));
        let lives: Vec<_> = cpus.iter().copied().map(Life::of).collect();
        for (event, life) in open::open_each(&request, places).zip(lives) {
            let event = event?;
            let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&self.wakeups, &event, epoll::EventData::new_u64(0), flags)
                .map_err(io::Error::from)?;
            let ring = Ring::map(event.as_fd(), RING_LEN)?;
            let source = Source { life, _event: event, ring, complete_until: (self.now)() };
            self.sources.insert(life.cpu, source);
        }
        Ok(())
    }

    /// A CPU that has come online since its ring was opened has reported nothing.
    fn check_cpus(&mut self) {
        let now = (self.now)();
        if now < self.cpus_checked + CPU_CHECK_INTERVAL {
            return;
        }
        let since = std::mem::replace(&mut self.cpus_checked, now);
        let mut deaf = cpus::online().unwrap_or_default();
        deaf.retain(|cpu| self.sources.get(cpu).is_none_or(|it| it.life != Life::of(*cpu)));
        if !deaf.is_empty() {
            self.drain();
            let _ = self.open_rings(&deaf);
            self.pending.push((since, Notice::LossUntil((self.now)())));
        }
    }
}

#[repr(C)]
#[derive(FromBytes)]
struct Mmap2 {
    pid: u32,
    tid: u32,
    address: u64,
    len: u64,
    offset: u64,
    major: u32,
    minor: u32,
    inode: u64,
    _generation_protection_and_flags: [u64; 2],
}

fn parse(kind: u32, misc: u16, body: &[u8], at: SystemTime) -> Option<(u32, Change)> {
    let task = || <[u32; 4]>::read_from_prefix(body).ok().map(|(it, _)| it);
    match kind {
        abi::PERF_RECORD_MMAP2 => {
            let (it, name) = Mmap2::read_from_prefix(body).ok()?;
            let mapping = Mapping {
                range: it.address..it.address.checked_add(it.len)?,
                offset: it.offset,
                executable: true,
                device: rustix::fs::makedev(it.major, it.minor),
                inode: it.inode,
                path: mapped::path_of(until_nul(name)),
            };
            Some((it.pid, Change::Map(mapping, Origin::Live { tid: it.tid, at: Some(at) })))
        }
        abi::PERF_RECORD_COMM if u32::from(misc) & abi::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            Some((task()?[0], Change::Exec))
        }
        abi::PERF_RECORD_FORK => {
            let [pid, parent, tid, _] = task()?;
            (pid == tid).then_some((pid, Change::Fork { parent }))
        }
        abi::PERF_RECORD_EXIT => {
            let [pid, _, tid, _] = task()?;
            (pid == tid).then_some((pid, Change::Exit))
        }
        _ => None,
    }
}
