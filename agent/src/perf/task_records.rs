//! The kernel's own records of forks, execs, mappings and exits, from a ring on each CPU.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll;
use rustix::io::Errno;
use tripline_stream::model::mapping::Mapping;
use tripline_stream::perf_format::task_record::TaskRecord;

use super::{Event, OpenError, Request, Target, abi};
use crate::host::cpus;
use crate::host::cpus::hotplug::OnlinePeriod;
use crate::sys::ring::{PerfRecord, Ring};

/// Room for the longest record. A ring that had less may have lost some without saying so yet.
const MAX_RECORD_LEN: usize = 8192;
const RING_LEN: usize = 128 << 10;
/// How often to look for CPUs that have come online.
const CPU_CHECK_INTERVAL: u64 = 250_000_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the kernel refused an event")]
    Refused(#[from] OpenError),
    #[error("cannot follow processes and their mappings")]
    Io(#[from] io::Error),
}

pub enum Notice {
    /// The process with this id has changed.
    Change(u32, TaskChange),
    /// Records are missing from the notice's own time until this one.
    LossUntil(u64),
}

pub enum TaskChange {
    Fork {
        parent: u32,
    },
    Exec,
    /// The process has mapped code.
    Map {
        tid: u32,
        mapping: Mapping,
    },
    /// The main thread has exited, or the exec of a setuid program has removed its perf events.
    Exit,
}

/// A new thread or process, and the thread that started it.
pub struct Birth {
    pub ts: u64,
    pub parent: u32,
    pub tid: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wake {
    AtEachRecord,
    /// Wake when a ring is a quarter full, which disturbs the tasks less.
    Seldom,
}

pub struct TaskRecords {
    request: Request,
    targets: Vec<Target>,
    rings: BTreeMap<u32, CpuRing>,
    /// An epoll instance that has all the rings, edge-triggered.
    pub wakeups: Arc<OwnedFd>,
    cpus_checked: u64,
    pending: Vec<(u64, Notice)>,
    /// If it is set, [`Self::take`] adds to it, in no order.
    pub births: Option<Vec<Birth>>,
    /// The time as the kernel's records have it.
    pub now: Box<dyn Fn() -> u64 + Send>,
}

/// One CPU's ring.
struct CpuRing {
    period: OnlinePeriod,
    _events: Vec<Event>,
    ring: Ring,
    /// Nothing was lost before this time.
    complete_until: u64,
}

fn request(wake: Wake, on_tasks: bool) -> Request {
    Request::software("the ring of memory mappings", abi::PERF_COUNT_SW_DUMMY).with(|attr| {
        attr.set_disabled(0);
        attr.set_inherit(on_tasks.into());
        attr.set_exclude_kernel(on_tasks.into());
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
        attr.wakeup_watermark = if wake == Wake::Seldom { RING_LEN as u32 / 4 } else { 1 };
    })
}

impl TaskRecords {
    /// Follows these threads and their descendants, or with `None` every task.
    pub fn open(
        tids: Option<&[u32]>,
        wake: Wake,
        now: impl Fn() -> u64 + Send + 'static,
    ) -> Result<Self, Error> {
        let tasks = |tids: &[u32]| tids.iter().copied().map(Target::Task).collect();
        let mut this = Self {
            request: request(wake, tids.is_some()),
            targets: tids.map_or(vec![Target::Everything], tasks),
            rings: BTreeMap::new(),
            wakeups: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?.into(),
            cpus_checked: now(),
            pending: vec![],
            births: None,
            now: Box::new(now),
        };
        this.open_rings(&cpus::online()?).map(|()| this)
    }

    /// Returns all that had been written when it was called, in time order.
    ///
    /// A record's causes on other CPUs were written before it was, so a second pass over the rings
    /// has them for every record of the first.
    pub fn take(&mut self) -> Vec<(u64, Notice)> {
        self.drain();
        let Some(cut) = self.pending.iter().map(|&(ts, _)| ts).max() else { return vec![] };
        self.drain();
        self.pending.sort_by_key(|&(ts, _)| ts);
        self.pending.drain(..self.pending.partition_point(|&(ts, _)| ts <= cut)).collect()
    }

    /// Whether [`Self::take`] has left later records, for which no wakeup may come.
    pub fn has_more(&self) -> bool {
        !self.pending.is_empty()
    }

    fn drain(&mut self) {
        for CpuRing { ring, complete_until, .. } in self.rings.values_mut() {
            let was_full = (ring.head() - ring.tail()) as usize + MAX_RECORD_LEN > RING_LEN;
            ring.read_to(u64::MAX, |PerfRecord { kind, misc, body }| {
                let Some((body, ts)) = body.split_last_chunk() else { return };
                let ts = u64::from_ne_bytes(*ts);
                if kind == abi::PERF_RECORD_LOST {
                    self.pending.push((*complete_until, Notice::LossUntil(ts)));
                }
                let record = TaskRecord::parse(kind, misc.into(), body);
                if let Some(TaskRecord::Fork { tid, parent_tid, .. }) = record
                    && let Some(births) = &mut self.births
                {
                    births.push(Birth { ts, parent: parent_tid, tid });
                }
                // Processes outside the agent's PID namespace all have the number 0.
                let change = record.and_then(process_change).filter(|&(pid, _)| pid != 0);
                self.pending.extend(change.map(|(pid, change)| (ts, Notice::Change(pid, change))));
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
        super::dump::attribute(&self.request);
        for &cpu in cpus {
            let (period, mut events) = (OnlinePeriod::of(cpu), Vec::new());
            for target in &self.targets {
                match super::call(&self.request.clone().on(target.clone(), Some(cpu)), None) {
                    Err(error) if error.errno == Errno::SRCH => {}
                    opened => events.push(opened?),
                }
            }
            let Some((first, others)) = events.split_first() else { continue };
            let ring = Ring::map(first.as_fd(), RING_LEN)?;
            others.iter().try_for_each(|event| event.set_output(first.as_fd()))?;
            let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&self.wakeups, first, epoll::EventData::new_u64(0), flags)
                .map_err(io::Error::from)?;
            let source = CpuRing { period, _events: events, ring, complete_until: (self.now)() };
            self.rings.insert(cpu, source);
        }
        Ok(())
    }

    /// Opens a ring on each CPU that has come online, and notes that its records are missing.
    pub fn check_cpus(&mut self) {
        let now = (self.now)();
        if now < self.cpus_checked + CPU_CHECK_INTERVAL {
            return;
        }
        let since = std::mem::replace(&mut self.cpus_checked, now);
        let mut unwatched = cpus::online().unwrap_or_default();
        unwatched.retain(|cpu| {
            self.rings.get(cpu).is_none_or(|ring| ring.period != OnlinePeriod::of(*cpu))
        });
        if !unwatched.is_empty() {
            self.drain();
            let _ = self.open_rings(&unwatched);
            self.pending.push((since, Notice::LossUntil((self.now)())));
        }
    }
}

/// Returns the process that a record changes, and how. A rename or another thread changes none.
fn process_change(record: TaskRecord) -> Option<(u32, TaskChange)> {
    match record {
        TaskRecord::Mmap(mmap) => {
            Some((mmap.pid, TaskChange::Map { tid: mmap.tid, mapping: mmap.code()? }))
        }
        TaskRecord::Comm { pid, is_exec, .. } => is_exec.then_some((pid, TaskChange::Exec)),
        TaskRecord::Fork { pid, tid, parent, .. } => {
            (pid == tid).then_some((pid, TaskChange::Fork { parent }))
        }
        TaskRecord::Exit { pid, tid } => (pid == tid).then_some((pid, TaskChange::Exit)),
    }
}
