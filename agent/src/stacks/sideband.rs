//! Follows forks, execs and mappings through perf's sideband records, on rings of their own.
//!
//! A thread takes each record as it comes, so that a file is opened while its process still runs.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use rustix::event::epoll;
use tripline_common::record::Header;

use super::history::{History, SpaceChange, SpaceLookup};
use super::{AddressSpace, AddressSpaces, MappingOrigin};
use crate::host::process::{mapped, threads};
use crate::perf::task_records;
use crate::perf::task_records::{Error, Notice, TaskRecords, Wake};
use crate::sys::task;

/// The epoll token that tells the thread to stop.
const STOPPED: u64 = 1;
/// How often to look whether processes without a main thread have ended, while there are records.
const LEADERLESS_CHECK_INTERVAL: u64 = 250_000_000;

pub struct Sideband {
    shared: Arc<Mutex<SidebandState>>,
    /// Closing it ends the thread.
    _running: io::PipeWriter,
}

struct SidebandState {
    records: TaskRecords,
    history: History,
    /// Processes whose main thread has exited before the others.
    leaderless: HashSet<u32>,
    leaderless_checked: u64,
}

impl Sideband {
    /// Follows `pids` and their descendants, or with `None` every process. `now` is the time as
    /// the kernel's records have it.
    pub fn start(
        pids: Option<&[u32]>,
        now: impl Fn() -> u64 + Send + 'static,
    ) -> Result<Self, Error> {
        let records = TaskRecords::open(None, Wake::AtEachRecord, now)?;
        let wakeups = records.wakeups.clone();
        let history = History::new(pids.is_none());
        let mut state =
            SidebandState { records, history, leaderless: HashSet::new(), leaderless_checked: 0 };
        for pid in
            pids.map_or_else(|| threads::processes().map(Vec::from_iter), |pids| Ok(pids.into()))?
        {
            let tid = threads::live(pid);
            if let Some(mappings) =
                mapped::mappings(tid).ok().filter(|mappings| !mappings.is_empty())
            {
                state.history.adopt(pid, tid, mappings);
                state.leaderless.extend((tid != pid).then_some(pid));
            }
        }
        let ((stopped, running), shared) = (io::pipe()?, Arc::new(Mutex::new(state)));
        let state = shared.clone();
        task::spawn_urgent("tripline-maps", async move { follow(&state, &wakeups, &stopped) })?;
        Ok(Self { shared, _running: running })
    }
}

impl AddressSpaces for Sideband {
    fn advance(&mut self, ts: u64) {
        let mut state = lock(&self.shared);
        state.records.check_cpus();
        state.catch_up();
        state.history.expire(ts);
    }

    /// A process that is not followed may be in scope all the same, for waking one that is.
    fn of(&mut self, hit @ &Header { pid, tid, ts, .. }: &Header) -> Option<Arc<AddressSpace>> {
        let mut state = lock(&self.shared);
        match state.history.at(pid, ts) {
            SpaceLookup::Known(space) => Some(space),
            SpaceLookup::Unread if pid != 0 => {
                let mappings =
                    mapped::mappings(tid).ok().filter(|mappings| !mappings.is_empty())?;
                state.catch_up();
                if matches!(state.history.at(pid, ts), SpaceLookup::Unread) {
                    state.history.adopt(pid, tid, mappings);
                }
                state.history.of(hit)
            }
            _ => None,
        }
    }
}

fn lock(shared: &Mutex<SidebandState>) -> MutexGuard<'_, SidebandState> {
    shared.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn follow(shared: &Mutex<SidebandState>, wakeups: &OwnedFd, stopped: &io::PipeReader) {
    let _ = epoll::add(wakeups, stopped, epoll::EventData::new_u64(STOPPED), epoll::EventFlags::IN);
    let mut events = Vec::with_capacity(8);
    while !events.drain(..).any(|event: epoll::Event| event.data.u64() == STOPPED) {
        if lock(shared).catch_up() {
            let _ = epoll::wait(wakeups, rustix::buffer::spare_capacity(&mut events), None);
        }
    }
}

impl SidebandState {
    /// Applies all that had been written when it was called, and tells whether nothing is left.
    fn catch_up(&mut self) -> bool {
        let booted = SystemTime::now() - Duration::from_nanos((self.records.now)());
        for (ts, notice) in self.records.take() {
            match notice {
                Notice::Change(pid, task_records::TaskChange::Exit)
                    if self.outlives_leader(pid, ts) =>
                {
                    self.leaderless.insert(pid);
                }
                Notice::Change(pid, change) => {
                    if !matches!(change, task_records::TaskChange::Map { .. }) {
                        self.leaderless.remove(&pid);
                    }
                    self.history.apply(ts, pid, live(change, booted + Duration::from_nanos(ts)))
                }
                Notice::LossUntil(until) => {
                    log::debug!("some memory mappings were missed; frames may lack names");
                    self.history.lose(ts, until);
                }
            }
        }
        let now = (self.records.now)();
        if now > self.leaderless_checked + LEADERLESS_CHECK_INTERVAL {
            self.leaderless_checked = now;
            for pid in self.leaderless.extract_if(|&pid| threads::live(pid) == pid) {
                self.history.apply(now, pid, SpaceChange::Exit);
            }
        }
        !self.records.has_more()
    }

    fn outlives_leader(&self, pid: u32, ts: u64) -> bool {
        matches!(self.history.at(pid, ts), SpaceLookup::Known(_)) && threads::live(pid) != pid
    }
}

fn live(change: task_records::TaskChange, at: SystemTime) -> SpaceChange {
    match change {
        task_records::TaskChange::Fork { parent } => SpaceChange::Fork { parent },
        task_records::TaskChange::Exec => SpaceChange::Exec,
        task_records::TaskChange::Map { tid, mapping } => {
            SpaceChange::Map(mapping, MappingOrigin::Live { tid, at })
        }
        task_records::TaskChange::Exit => SpaceChange::Exit,
    }
}
