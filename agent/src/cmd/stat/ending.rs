//! What ends a count: its targets' exit, its duration or a signal.

use std::future::pending;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use tokio::net::unix::pipe::Receiver;
use tokio::signal::unix::{self, SignalKind};

use crate::launch::Child;
use crate::model::scope::{Scope, Tasks};

/// How often to look for a thread, which has no pidfd before Linux 6.9.
const THREAD_CHECK: Duration = Duration::from_millis(100);

pub struct Signals([unix::Signal; 2]);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([unix::signal(SignalKind::interrupt())?, unix::signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
        }
    }
}

pub async fn exit_of(pidfd: impl AsFd) -> io::Result<()> {
    // A pipe's receiver is tokio's safe way to wait until any descriptor is readable.
    Receiver::from_owned_fd_unchecked(pidfd.as_fd().try_clone_to_owned()?)?.readable().await
}

/// Waits for the launched command, or else for all the processes or threads in scope.
pub async fn targets_gone(child: Option<&Child>, scope: &Scope) -> io::Result<()> {
    if let Some(child) = child {
        return exit_of(child).await;
    } else if scope.is_per_cpu() {
        return pending().await;
    }
    for &id in scope.ids() {
        let process =
            Pid::from_raw(id as i32).filter(|_| matches!(scope.tasks, Tasks::Processes(_)));
        if let Some(Ok(pidfd)) = process.map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
            exit_of(pidfd).await?;
            continue;
        }
        let stat = || procfs::process::Process::new(id as i32).and_then(|task| task.stat());
        while stat().is_ok_and(|stat| stat.state != 'Z') {
            tokio::time::sleep(THREAD_CHECK).await;
        }
    }
    Ok(())
}
