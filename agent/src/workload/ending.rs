//! What ends a capture or a count, and what then becomes of a launched command.

use std::io::IsTerminal;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, bail};
use log::Level;
use rustix::process::Signal;
use tokio::time::{Instant, sleep_until, timeout};

use super::signals::{Signals, StopSignal};
use super::targets::{Targets, process_ended};
use crate::host::process::launch::{Child, Exit};
use crate::sys::readiness::{or_never, readable};

/// A process may have sent its interrupt to the whole group, which nothing shows. A second one
/// could cut the command's clean-up short.
const INTERRUPT_GRACE: Duration = Duration::from_millis(300);
/// Children that outlive their parent by less than this are not worth a message.
const BRIEF_SURVIVAL: Duration = Duration::from_millis(100);
/// How long a command may take over a signal before the user is told of the wait.
const SLOW_EXIT: Duration = Duration::from_secs(1);

/// A task in scope that has outlived the command or the processes that the user named.
pub struct Orphan {
    pub pid: Option<u32>,
    /// This is readable once it has ended.
    pub ended: OwnedFd,
}

#[derive(Clone, Copy)]
enum EndCause {
    Signal(StopSignal),
    /// The time is up, or there is nothing left to observe.
    Done,
}

pub struct Ending<'a> {
    signals: &'a Signals,
    child: Option<&'a mut Child>,
    targets: Targets,
    deadline: Option<Instant>,
    cause: Option<EndCause>,
    has_orphans: bool,
}

impl<'a> Ending<'a> {
    pub fn new(
        signals: &'a Signals,
        child: Option<&'a mut Child>,
        targets: Targets,
        duration: Option<Duration>,
    ) -> Self {
        let deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
        Self { signals, child, targets, deadline, cause: None, has_orphans: false }
    }

    /// Waits until it is time to stop. Once the command or the targets have exited, it goes on for
    /// as long as `orphans` finds any. It may be cancelled and called again.
    pub async fn reached(&mut self, mut orphans: impl FnMut() -> Result<Vec<Orphan>>) {
        let Self { signals, child, targets, deadline, has_orphans, .. } = self;
        let all_ended = async {
            let has_command_ended = tokio::select! {
                () = or_never(child.as_deref().map(process_ended)) => true,
                () = targets.ended() => false,
            };
            if let Some(child) = child.as_mut().filter(|_| has_command_ended) {
                // A daemon may be waiting for its parent to be gone, and a zombie is not.
                let _ = child.wait();
                if !targets.is_empty() {
                    return Ok(());
                }
            }
            wait_for_orphans(&mut orphans, has_orphans).await
        };
        self.cause = Some(tokio::select! {
            biased;
            stop = signals.next() => EndCause::Signal(stop),
            () = or_never(deadline.map(sleep_until)) => EndCause::Done,
            ended = all_ended => {
                if let Err(error) = ended {
                    log::warn!("children that are still running may be left out: {error:#}");
                }
                EndCause::Done
            }
        });
    }

    pub fn was_signalled(&self) -> bool {
        matches!(self.cause, Some(EndCause::Signal(_)))
    }

    /// Waits for a signal while the output takes the rest, and says whether it is a second one.
    pub async fn signalled_again(&mut self) -> bool {
        let stop = self.signals.next().await;
        // The kernel repeats its warning of the CPU limit every second.
        if stop.for_command().is_none() && self.was_signalled() {
            return false;
        }
        matches!(self.cause.replace(EndCause::Signal(stop)), Some(EndCause::Signal(_)))
    }

    /// Call it once everything is detached. A command that the user has not asked to stop runs on
    /// to its end; any other gets the signal that stopped the capture, or `SIGTERM`.
    pub async fn finish(mut self) -> Result<Option<Exit>> {
        let is_limit =
            |cause| matches!(cause, Some(EndCause::Signal(stop)) if stop.for_command().is_none());
        let is_over_limit = is_limit(self.cause);
        if std::mem::take(&mut self.has_orphans) {
            log::info!("the children that outlived their parent are left running");
        } else if self.cause.is_none() && self.child.is_some() {
            notify("tracing has stopped; the command runs on");
        }
        while self.child.is_some() && (self.cause.is_none() || is_limit(self.cause)) {
            self.reached(|| Ok(Vec::new())).await;
        }
        let exit = match self.child {
            Some(child) => Some(end_command(child, self.cause, self.signals).await?),
            None => None,
        };
        if is_over_limit {
            bail!("stopped early, at the limit on CPU time (ulimit -t)");
        }
        Ok(exit)
    }
}

/// Tells a person at a terminal why nothing seems to happen.
pub fn notify(message: &str) {
    log::log!(
        if std::io::stderr().is_terminal() { Level::Info } else { Level::Debug },
        "{message}"
    );
}

/// Waits until no orphan is left. `is_known` is whether the user has been told that there are some.
async fn wait_for_orphans(
    find: &mut impl FnMut() -> Result<Vec<Orphan>>,
    is_known: &mut bool,
) -> Result<()> {
    let quiet_until = Instant::now() + BRIEF_SURVIVAL;
    loop {
        let orphans = find()?;
        if orphans.is_empty() {
            *is_known = false;
            return Ok(());
        }
        if Instant::now() >= quiet_until && !std::mem::replace(is_known, true) {
            let pids =
                Vec::from_iter(orphans.iter().filter_map(|orphan| Some(orphan.pid?.to_string())));
            let pids =
                if pids.is_empty() { String::new() } else { format!(" ({})", pids.join(", ")) };
            log::info!(
                "waiting for children that outlived their parent{pids}; Ctrl-C stops, and --no-wait would not wait"
            );
        }
        let all_ended = async {
            for orphan in &orphans {
                process_ended(&orphan.ended).await;
            }
        };
        tokio::select! {
            () = all_ended => {}
            () = sleep_until(quiet_until), if !*is_known => {}
        }
    }
}

/// Asks the command to stop, and waits. It is never killed, since it may need long to shut down.
async fn end_command(
    child: &mut Child,
    cause: Option<EndCause>,
    signals: &Signals,
) -> Result<Exit> {
    let pass_on = |child: &Child, stop: StopSignal| {
        let unsent = stop.for_command().filter(|_| !stop.has_reached(child.pid()));
        unsent.into_iter().for_each(|signal| child.signal(signal));
    };
    match cause {
        Some(EndCause::Signal(stop)) => {
            if stop.for_command() == Some(Signal::INT) {
                let _ = timeout(INTERRUPT_GRACE, readable(&*child)).await;
            }
            pass_on(child, stop);
        }
        _ => child.signal(Signal::TERM),
    }
    let mut notice = Some(Instant::now() + SLOW_EXIT);
    loop {
        tokio::select! {
            () = readable(&*child) => return Ok(child.wait()?),
            stop = signals.next() => pass_on(child, stop),
            () = or_never(notice.map(sleep_until)) => {
                log::info!("waiting for the command ({}), which was asked to stop", child.pid());
                notice = None;
            }
        }
    }
}
