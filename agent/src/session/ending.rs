//! What ends a capture, as futures.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;
use std::{future, io};

use anyhow::{Result, anyhow};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, waitid};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::timeout;

use crate::capture::KernelLog;
use crate::launch::Child;
use crate::model::scope::Tasks;
use crate::sys::process::is_ignored;
use crate::sys::readiness::readable;

/// A thread has no pidfd before Linux 6.9.
const THREAD_POLL: Duration = Duration::from_millis(200);
/// A terminal's Ctrl-C has reached the command too. A second could cut its clean-up short.
const INTERRUPT_GRACE: Duration = Duration::from_millis(300);

/// The signals that ask for a stop. Once this exists, they no longer kill.
pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    /// Under `nohup` it stays ignored.
    hangup: Option<unix::Signal>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let hangup = (!is_ignored(libc::SIGHUP)).then(|| unix::signal(SignalKind::hangup()));
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hangup: hangup.transpose()?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::INT,
            _ = self.terminate.recv() => Signal::TERM,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Signal::HUP,
        }
    }
}

/// The tasks of `-p` or `-t`.
#[derive(Default)]
pub struct Targets {
    processes: Vec<OwnedFd>,
    threads: Vec<u32>,
}

impl Targets {
    /// Fails unless they all exist.
    pub fn find(tasks: &Tasks) -> Result<Self> {
        Ok(match tasks {
            Tasks::Processes(pids) => {
                let processes = pids.iter().map(|&pid| process(pid)).collect::<Result<_>>()?;
                Self { processes, threads: Vec::new() }
            }
            Tasks::Threads(tids) => match tids.iter().find(|&&tid| !exists(tid)) {
                Some(tid) => return Err(anyhow!("there is no thread {tid}")),
                None => Self { processes: Vec::new(), threads: tids.clone() },
            },
            _ => Self::default(),
        })
    }

    /// Never, if there are none.
    pub async fn ended(&self) {
        if self.processes.is_empty() && self.threads.is_empty() {
            return future::pending().await;
        }
        for process in &self.processes {
            process_ended(process).await;
        }
        for &tid in &self.threads {
            while exists(tid) {
                tokio::time::sleep(THREAD_POLL).await;
            }
        }
    }
}

/// The kernel wakes a pidfd just before it signals the parent, and that signal is an event of the
/// process too. It holds the task list's lock throughout, which `waitid` takes even for a stranger.
pub async fn process_ended(pidfd: impl AsFd) {
    readable(&pidfd).await;
    let leave_alone = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let _ = waitid(WaitId::PidFd(pidfd.as_fd()), leave_alone);
}

fn exists(tid: u32) -> bool {
    // A zombie is still listed, but has no mount namespace.
    std::fs::File::open(format!("/proc/{tid}/mounts")).is_ok()
}

fn process(pid: u32) -> Result<OwnedFd> {
    let opened = Pid::from_raw(pid as i32).ok_or(Errno::SRCH);
    opened.and_then(|pid| pidfd_open(pid, PidfdFlags::empty())).map_err(|errno| match errno {
        Errno::INVAL | Errno::NOENT if exists(pid) => anyhow!("{pid} is a thread: use -t {pid}"),
        Errno::SRCH | Errno::INVAL | Errno::NOENT => anyhow!("there is no process {pid}"),
        errno => anyhow!("cannot follow process {pid}: {errno}"),
    })
}

/// Passes the programs' diagnostics to the logger for as long as it is polled.
pub async fn relay(log: &mut Option<KernelLog>) -> std::convert::Infallible {
    while let Some(log) = log {
        readable(&*log).await;
        log.flush();
    }
    future::pending().await
}

pub async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => future::pending().await,
    }
}

/// A command does not outlive its trace. Further signals are passed on to it.
pub async fn end_command(
    child: &mut Child,
    signal: Option<Signal>,
    signals: &mut Signals,
) -> Result<u8> {
    if signal != Some(Signal::INT) || timeout(INTERRUPT_GRACE, readable(&*child)).await.is_err() {
        child.signal(signal.unwrap_or(Signal::TERM));
    }
    loop {
        tokio::select! {
            () = readable(&*child) => return Ok(child.wait()?.code()),
            received = signals.next() => child.signal(received),
        }
    }
}
