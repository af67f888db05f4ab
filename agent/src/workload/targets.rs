//! The tasks whose exit ends a capture.

use std::future;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

use crate::host::process::threads;
use crate::sys::readiness::{is_readable, readable};

/// A thread has no pidfd before Linux 6.9.
const THREAD_POLL: Duration = Duration::from_millis(200);

/// The tasks of `-p` or `-t`.
#[derive(Default)]
pub struct Targets {
    processes: Vec<OwnedFd>,
    threads: Vec<u32>,
}

impl Targets {
    /// Fails unless they all exist.
    pub fn named(pids: &[u32], tids: &[u32]) -> Result<Self> {
        if let Some(tid) = tids.iter().find(|&&tid| !threads::is_alive(tid)) {
            bail!("there is no thread {tid}");
        }
        let processes = pids.iter().map(|&pid| process(pid)).collect::<Result<_>>()?;
        Ok(Self { processes, threads: tids.into() })
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty() && self.threads.is_empty()
    }

    /// Waits until they have all exited, or for ever if there are none.
    pub async fn ended(&self) {
        if self.is_empty() {
            return future::pending().await;
        }
        for process in &self.processes {
            process_ended(process).await;
        }
        for &tid in &self.threads {
            while threads::is_alive(tid) {
                tokio::time::sleep(THREAD_POLL).await;
            }
        }
    }
}

/// Waits until a process has exited and signalled its parent, which is one of its events too.
/// `do_notify_parent` wakes the pidfd first, but holds the task list's lock throughout, and `waitid`
/// takes that lock even for another's child.
pub async fn process_ended(pidfd: impl AsFd) {
    readable(&pidfd).await;
    let leave_alone = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let _ = waitid(WaitId::PidFd(pidfd.as_fd()), leave_alone);
}

fn process(pid: u32) -> Result<OwnedFd> {
    if let Some(owner) = threads::processes_of(&[pid]).pop().filter(|&owner| owner != pid) {
        bail!("{pid} is a thread: use -t {pid}, or -p {owner} for its whole process");
    }
    let opened = Pid::from_raw(pid as i32).ok_or(Errno::SRCH);
    match opened.and_then(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Ok(pidfd) if is_readable(&pidfd) => Err(anyhow!("process {pid} has already exited")),
        Ok(pidfd) => Ok(pidfd),
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Err(anyhow!("there is no process {pid}")),
        Err(errno) => Err(anyhow!("cannot follow process {pid}: {errno}")),
    }
}
