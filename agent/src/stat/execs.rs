//! Finds the counted processes that run a setuid program, at which the kernel removes their
//! counters, and opens those again.
//!
//! The kernel reports the removal (`begin_new_exec`) as an exit. That record comes between the exec's record and the program's
//! first mapping, where no other exit can.

use std::collections::{HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit, test_kill_process};

use super::counters::{Missed, OpenCounters};
use crate::capture::Clock;
use crate::host::cpus;
use crate::host::process::threads;
use crate::perf::task_records::{Notice, TaskChange, TaskRecords, Wake};
use crate::spec::scope::Scope;

/// The counters that a process has.
#[derive(Clone, Copy, PartialEq)]
enum CountedBy {
    /// It has the counters that were opened first.
    Original,
    /// It has those that were opened on the process `on`. A child from before `since` has none.
    Reopened { on: u32, since: u64 },
    /// Its counters are gone, and are to be opened again.
    Nothing,
    /// Its counters could not be opened again.
    Uncounted,
}

struct CountedProcess {
    counted_by: CountedBy,
    /// It has begun an exec, and mapped nothing since.
    is_loading: bool,
}

pub struct ExecMonitor {
    records: TaskRecords,
    /// Without the right to see every task, it sees nothing more of one that has lost its counters.
    sees_all: bool,
    follows_children: bool,
    processes: HashMap<u32, CountedProcess>,
    /// The processes on which counters were opened again.
    reopened: HashSet<u32>,
    /// The number of processes at which to forget those that have gone.
    prune_at: usize,
    has_lost_uncounted: bool,
    has_warned: bool,
}

fn exists(pid: u32) -> bool {
    Pid::from_raw(pid as i32).is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
}

impl ExecMonitor {
    pub fn follow(scope: &Scope) -> Result<Self> {
        let open = |tids: Option<&[u32]>| {
            let clock = Clock::new();
            TaskRecords::open(tids, Wake::Seldom, move || clock.now())
        };
        let pids = threads::processes_of(scope.ids());
        // Events on whole CPUs add nothing to the cost of a fork, which is being measured.
        let (records, sees_all) = match open(None) {
            Ok(records) => (records, true),
            Err(_) => {
                let tids =
                    Vec::from_iter(pids.iter().flat_map(|&pid| threads::of_process(pid)).flatten());
                let room = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
                let needed = (tids.len() * cpus::online()?.len()) as u64;
                ensure!(
                    needed <= room,
                    "following {} threads takes too many descriptors",
                    tids.len()
                );
                (open(Some(&tids))?, false)
            }
        };
        let original =
            |pid| (pid, CountedProcess { counted_by: CountedBy::Original, is_loading: false });
        Ok(Self {
            records,
            sees_all,
            follows_children: scope.inherit,
            processes: pids.into_iter().map(original).collect(),
            reopened: HashSet::new(),
            prune_at: 0,
            has_lost_uncounted: false,
            has_warned: false,
        })
    }

    /// Reads the new records and reopens counters. `variable_rows` has the row and the process of each
    /// watchpoint on a named variable. A process that is `held` at its exec has missed nothing.
    pub fn poll(
        &mut self,
        counters: &mut OpenCounters,
        variable_rows: &[(usize, u32)],
        held: Option<u32>,
    ) {
        let mut wakeups = [const { MaybeUninit::uninit() }; 64];
        let _ = epoll::wait(&self.records.wakeups, &mut wakeups, Some(&Timespec::default()));
        // Exits are checked first, so that the records then hold all that these processes did.
        let prunes = self.processes.len() >= self.prune_at || !self.reopened.is_empty();
        let gone =
            Vec::from_iter(self.processes.keys().copied().filter(|&pid| prunes && !exists(pid)));
        self.records.check_cpus();
        for (ts, notice) in self.records.take() {
            match notice {
                Notice::Change(pid, change) => {
                    // After an exec, the addresses of a process's variables mean nothing.
                    if matches!(change, TaskChange::Exec) && self.processes.contains_key(&pid) {
                        counters.mark(Missed::Exec, |row| variable_rows.contains(&(row, pid)));
                    }
                    self.apply(ts, pid, change);
                }
                Notice::LossUntil(_) if std::mem::replace(&mut self.has_warned, true) => {}
                Notice::LossUntil(_) => log::warn!(
                    "some execs went unseen; a setuid program among them is not in the counts"
                ),
            }
        }
        self.reopen(counters, |row| variable_rows.iter().all(|&(other, _)| other != row), held);
        for pid in gone {
            self.processes.remove(&pid);
        }
        if prunes {
            self.prune_at = 2 * self.processes.len() + 1024;
            let is_unused = |&pid: &u32| {
                !self.processes.values().any(|process| matches!(process.counted_by, CountedBy::Reopened { on, .. } if on == pid))
            };
            self.reopened.extract_if(is_unused).for_each(|pid| counters.retire_from(pid));
        }
    }

    fn apply(&mut self, ts: u64, pid: u32, change: TaskChange) {
        if let TaskChange::Fork { parent } = change {
            let parent = self.processes.get(&parent).filter(|_| self.follows_children);
            let counted_by = parent.map(|parent| match parent.counted_by {
                CountedBy::Reopened { since, .. } if ts < since => CountedBy::Nothing,
                counted_by => counted_by,
            });
            match counted_by {
                Some(counted_by) => {
                    self.processes.insert(pid, CountedProcess { counted_by, is_loading: false })
                }
                None => self.processes.remove(&pid),
            };
            return;
        }
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let was_loading =
            std::mem::replace(&mut process.is_loading, matches!(change, TaskChange::Exec));
        // Counters that were opened after the exec removed the old ones are still there.
        let is_stale =
            matches!(process.counted_by, CountedBy::Reopened { since, .. } if ts < since);
        if matches!(change, TaskChange::Exit) && was_loading && !is_stale {
            process.counted_by = CountedBy::Nothing;
        }
    }

    fn reopen(
        &mut self,
        counters: &mut OpenCounters,
        is_counted: impl Fn(usize) -> bool,
        held: Option<u32>,
    ) {
        let mut has_missed = self.has_lost_uncounted;
        for (&pid, process) in &mut self.processes {
            if process.counted_by == CountedBy::Nothing {
                // A child that starts meanwhile may have the counters, so it is not given more.
                let since = (self.records.now)();
                let is_open = self.sees_all && counters.extend_to(pid, &is_counted);
                process.counted_by = if is_open {
                    CountedBy::Reopened { on: pid, since }
                } else {
                    CountedBy::Uncounted
                };
                self.reopened.extend(is_open.then_some(pid));
                self.has_lost_uncounted |= !self.sees_all;
                has_missed |= held != Some(pid);
            }
            has_missed |= process.counted_by == CountedBy::Uncounted;
        }
        if has_missed {
            counters.mark(Missed::Setuid, is_counted);
        }
    }
}

/// The descriptor is readable when there are many records to take.
impl AsFd for ExecMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.wakeups.as_fd()
    }
}
