//! Finds the counted processes that run a setuid program, at which the kernel removes their
//! counters, and opens those again.
//!
//! The kernel reports the removal as an exit. It comes between the exec's record and the program's
//! first mapping, where no other exit can.

use std::collections::{HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit, test_kill_process};

use super::Counting;
use super::counters::Missed;
use crate::capture::Clock;
use crate::host::{cpus, threads};
use crate::perf::task_records::{Change, Notice, TaskRecords, Wake};
use crate::spec::scope::Scope;

#[derive(Clone, Copy, PartialEq)]
enum Cover {
    /// By the counters that were opened first.
    Original,
    /// By those that were opened on the process `on`. A child from before `since` has none.
    Reopened {
        on: u32,
        since: u64,
    },
    /// Its counters are gone, and are to be opened again.
    Bare,
    Uncounted,
}

struct Process {
    cover: Cover,
    /// It has begun an exec, and mapped nothing since.
    is_loading: bool,
}

pub struct Execs {
    records: TaskRecords,
    /// Without the right to see every task, it sees nothing more of one that has lost its counters.
    sees_all: bool,
    follows_children: bool,
    processes: HashMap<u32, Process>,
    /// The processes on which counters were opened again.
    reopened: HashSet<u32>,
    /// The number of processes at which to forget those that have gone.
    prune_at: usize,
    has_lost_uncounted: bool,
    has_warned: bool,
}

fn exists(pid: u32) -> bool {
    Pid::from_raw(pid as i32).is_some_and(|it| test_kill_process(it) != Err(Errno::SRCH))
}

impl Execs {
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
                    Vec::from_iter(pids.iter().flat_map(|&it| threads::of_process(it)).flatten());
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
        let original = |pid| (pid, Process { cover: Cover::Original, is_loading: false });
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

    /// A process that is `held` at its exec has missed nothing.
    pub fn tend(&mut self, counting: &mut Counting, held: Option<u32>) {
        let mut wakeups = [const { MaybeUninit::uninit() }; 64];
        let _ = epoll::wait(&self.records.wakeups, &mut wakeups, Some(&Timespec::default()));
        // Before the records are read, which then hold all that these processes did.
        let prunes = self.processes.len() >= self.prune_at || !self.reopened.is_empty();
        let gone =
            Vec::from_iter(self.processes.keys().copied().filter(|&it| prunes && !exists(it)));
        self.records.check_cpus();
        for (ts, notice) in self.records.take() {
            match notice {
                Notice::Change(pid, change) => self.apply(ts, pid, change, counting),
                Notice::LossUntil(_) if std::mem::replace(&mut self.has_warned, true) => {}
                Notice::LossUntil(_) => log::warn!(
                    "some execs went unseen; a setuid program among them is not in the counts"
                ),
            }
        }
        self.reopen(counting, held);
        for pid in gone {
            self.processes.remove(&pid);
        }
        if prunes {
            self.prune_at = 2 * self.processes.len() + 1024;
            let is_on =
                |pid, it: &Process| matches!(it.cover, Cover::Reopened { on, .. } if on == pid);
            let is_spent = |&pid: &u32| !self.processes.values().any(|it| is_on(pid, it));
            self.reopened.extract_if(is_spent).for_each(|pid| counting.counters.retire_from(pid));
        }
    }

    fn apply(&mut self, ts: u64, pid: u32, change: Change, counting: &mut Counting) {
        if let Change::Fork { parent } = change {
            let parent = self.processes.get(&parent).filter(|_| self.follows_children);
            let cover = parent.map(|it| match it.cover {
                Cover::Reopened { since, .. } if ts < since => Cover::Bare,
                cover => cover,
            });
            match cover {
                Some(cover) => self.processes.insert(pid, Process { cover, is_loading: false }),
                None => self.processes.remove(&pid),
            };
            return;
        }
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let was_loading =
            std::mem::replace(&mut process.is_loading, matches!(change, Change::Exec));
        match change {
            Change::Exec => counting.end_variables_of(pid),
            // Counters that were opened after that moment are still there.
            Change::Exit if matches!(process.cover, Cover::Reopened { since, .. } if ts < since) => {
            }
            Change::Exit if was_loading => process.cover = Cover::Bare,
            _ => {}
        }
    }

    fn reopen(&mut self, counting: &mut Counting, held: Option<u32>) {
        let is_counted = |row| !counting.variable_rows.iter().any(|it| it.0 == row);
        let mut has_missed = self.has_lost_uncounted;
        for (&pid, process) in &mut self.processes {
            if process.cover == Cover::Bare {
                // A child that starts meanwhile may have the counters, so it is not given more.
                let since = (self.records.now)();
                let is_open = self.sees_all && counting.counters.extend_to(pid, is_counted);
                process.cover =
                    if is_open { Cover::Reopened { on: pid, since } } else { Cover::Uncounted };
                self.reopened.extend(is_open.then_some(pid));
                self.has_lost_uncounted |= !self.sees_all;
                has_missed |= held != Some(pid);
            }
            has_missed |= process.cover == Cover::Uncounted;
        }
        if has_missed {
            counting.counters.mark(Missed::Setuid, is_counted);
        }
    }
}

/// Readable when there are many records to take.
impl AsFd for Execs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.wakeups.as_fd()
    }
}
