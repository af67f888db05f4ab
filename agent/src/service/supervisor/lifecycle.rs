//! Keeps one capture going, through failures, restarts of its unit and changes.

use std::future::pending;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::arm::{ArmedCapture, CaptureSpec};
use super::pinned_ids::AllEnded;
use super::reconfigure::{Reconfiguration, Reconfigurations, SupervisorContext};
use super::variable_owners::{Image, OwnerFinder};
use super::{arm, variable_owners};
use crate::capture::Clock;
use crate::diagnose::error_chain;
use crate::host::cgroup::unit;
use crate::service::pipeline::RunningPipeline;
use crate::service::status::{CaptureState, CaptureStatus};
use crate::sys::heap;
use crate::sys::readiness::or_never;

/// A disabled capture is retried this often, since a module may be loaded or a cgroup made at any
/// time.
const RETRY: Duration = Duration::from_secs(60);
const UNIT_POLL: Duration = Duration::from_secs(1);
/// A unit that has just stopped, or is starting, is polled more often.
const FIRST_POLL: Duration = Duration::from_millis(50);

/// Why a run, or a wait, is at an end.
#[derive(PartialEq)]
enum Outcome {
    Over,
    Stopped,
    Changed,
}

pub struct Supervisor {
    spec: CaptureSpec,
    reconfigurations: Reconfigurations,
    debug_level: watch::Receiver<u8>,
    reply: Option<oneshot::Sender<String>>,
    /// What to return to if a changed capture cannot be armed after all, and then the reason.
    fallback: Option<(CaptureSpec, Option<Instant>)>,
    refusal: Option<String>,
    slow_to_close: Vec<OwnedFd>,
    /// When the last run ended, on the programs' clock.
    ended: Option<u64>,
    /// When its `duration` is over.
    ends: Option<Instant>,
}

impl Supervisor {
    pub fn new(
        name: &str,
        Reconfiguration { spec, reply }: Reconfiguration,
        context: SupervisorContext,
        debug_level: watch::Receiver<u8>,
        changes: mpsc::UnboundedReceiver<Reconfiguration>,
    ) -> Self {
        Self {
            ends: spec.ends(),
            spec,
            reconfigurations: Reconfigurations { name: name.into(), context, changes },
            debug_level,
            reply,
            fallback: None,
            refusal: None,
            slow_to_close: Vec::new(),
            ended: None,
        }
    }

    pub async fn until_stopped(&mut self) {
        loop {
            let result = match OwnerFinder::of(&self.spec.config) {
                Some(finder) => match arm::scope(&self.spec.config) {
                    Ok(_) => Ok(self.follow(&finder).await),
                    Err(error) => Err(error),
                },
                None => self.arm_and_run(&[]).await,
            };
            let pause = match result {
                Ok(Outcome::Stopped) => return,
                Ok(Outcome::Changed) => continue,
                Ok(Outcome::Over) => {
                    self.report(
                        CaptureState::Ended,
                        "its duration or its processes are over".into(),
                    );
                    None
                }
                Err(error) if error.is::<AllEnded>() => {
                    self.report(CaptureState::Ended, error.to_string());
                    None
                }
                Err(error) => {
                    self.report(CaptureState::Disabled, error_chain::describe(&error));
                    Some(RETRY)
                }
            };
            match self.wait(pause).await {
                Outcome::Stopped => return,
                Outcome::Over => self.ends = self.spec.ends(),
                Outcome::Changed => {}
            }
        }
    }

    /// Runs the capture anew for each life of a unit, since its variables move. Looking for them
    /// is costly, so it is repeated less and less while the unit's processes stay the same.
    async fn follow(&mut self, finder: &OwnerFinder) -> Outcome {
        let (mut seen, mut pause, mut due) = (Vec::new(), FIRST_POLL, Instant::now());
        loop {
            let images = finder.images();
            if images != seen {
                (seen, pause, due) = (images, FIRST_POLL, Instant::now());
            }
            if due <= Instant::now() {
                (due, pause) = (Instant::now() + pause, RETRY.min(2 * pause));
                match finder.owners(&seen) {
                    Err(error) => self.report(CaptureState::Waiting, error_chain::describe(&error)),
                    Ok(owners) if owners.is_empty() => {
                        let idle = || format!("{} has no process", finder.unit);
                        let reason = unit::absence(&finder.unit).unwrap_or_else(idle);
                        self.report(CaptureState::Waiting, reason);
                    }
                    Ok(owners) => match self.arm_and_run(&owners).await {
                        Ok(Outcome::Over) => pause = FIRST_POLL,
                        Ok(end) => return end,
                        Err(error) => {
                            self.report(CaptureState::Disabled, error_chain::describe(&error))
                        }
                    },
                }
            }
            if self.ends.is_some_and(|ends| ends <= Instant::now()) {
                return Outcome::Over;
            }
            match self.wait(Some((pause / 2).min(UNIT_POLL))).await {
                Outcome::Over => {}
                end => return end,
            }
        }
    }

    async fn wait(&mut self, time: Option<Duration>) -> Outcome {
        self.slow_to_close.clear();
        heap::trim();
        let successor = tokio::select! {
            () = or_never(time.map(sleep)) => return Outcome::Over,
            () = async { while self.debug_level.changed().await.is_ok() {} } => return Outcome::Stopped,
            successor = self.reconfigurations.next(&self.spec, None) => successor,
        };
        self.adopt(successor)
    }

    fn adopt(&mut self, change: Reconfiguration) -> Outcome {
        let old = (std::mem::replace(&mut self.spec, change.spec), self.ends);
        // Only a reload has someone waiting, and only it begins the `duration` anew.
        if change.reply.is_some() {
            (self.ends, self.fallback) = (self.spec.ends(), Some(old));
        }
        self.reply = change.reply;
        Outcome::Changed
    }

    fn status(&self, change: impl FnOnce(&mut CaptureStatus)) {
        let Reconfigurations { name, context, .. } = &self.reconfigurations;
        change(context.shared.lock().captures.entry(name.clone()).or_default());
    }

    /// Publishes the capture's state, logs it if it is new, and answers a reload that is waiting.
    fn report(&mut self, state: CaptureState, reason: String) {
        let mut is_new = false;
        self.status(|status| {
            is_new = (status.state, &status.reason) != (state, &reason);
            (status.state, status.stalled) = (state, false);
            status.reason.clone_from(&reason);
        });
        let level =
            if state == CaptureState::Disabled { log::Level::Error } else { log::Level::Info };
        if is_new {
            log::log!(level, "{}: {}: {reason}", self.reconfigurations.name, <&str>::from(state));
        }
        self.fallback = None;
        if let (Some(reply), Some(refusal)) = (self.reply.take(), self.refusal.take()) {
            let _ = reply.send(refusal);
        }
    }

    /// Runs the capture until it ends or is told to.
    async fn arm_and_run(&mut self, owners: &[Image]) -> Result<Outcome> {
        match (self.reconfigurations.arm(&self.spec, owners).await, self.fallback.take()) {
            (Err(error), Some(old)) => {
                ((self.spec, self.ends), self.refusal) = (old, Some(error_chain::describe(&error)));
                Ok(Outcome::Changed)
            }
            (prepared, _) => self.run(prepared?).await,
        }
    }

    async fn run(&mut self, prepared: ArmedCapture) -> Result<Outcome> {
        let description = prepared.describe();
        let ArmedCapture { armed, counters, targets, owners, cgroup_name } = prepared;
        let mut run = armed.map(|pipeline| pipeline.start(self.ended)).transpose()?;
        heap::trim();
        let stats = run.as_ref().map(|run| run.stats.clone());
        let (capture, Reconfigurations { name, context, .. }) =
            (&self.spec.config.options.capture, &self.reconfigurations);
        context.shared.lock().show(name, stats.clone());
        self.status(|status| {
            status.counters = counters.clone();
            status.fails_on_loss = capture.fail_on_loss;
        });
        if let Some(absence) = capture.unit.as_deref().and_then(unit::absence) {
            log::warn!("{name}: {absence}");
        }
        let heartbeat = context.heartbeat;
        self.report(CaptureState::Running, description);
        self.slow_to_close.clear();

        let until_dropped = async {
            loop {
                let level = *self.debug_level.borrow_and_update();
                stats.iter().for_each(|stats| stats.live.merger.debug.store(level, Relaxed));
                if self.debug_level.changed().await.is_err() {
                    break;
                }
            }
        };
        let follow_unit = or_never(counters.as_ref().map(|counters| counters.follow_unit()));
        let follow_cpus =
            or_never(counters.as_ref().map(|counters| counters.follow_cpus(heartbeat)));
        let outdated = async {
            or_never(stats.as_ref().map(|stats| stats.live.merger.outdated.notified())).await;
            Reconfiguration { spec: self.spec.clone(), reply: None }
        };
        let mut finished = None;
        let failure = async {
            let Some(RunningPipeline { stream, .. }) = &mut run else { return pending().await };
            finished = Some((&mut stream.finished).await);
        };
        let (mut end, mut successor) = (Ok(Outcome::Over), None);
        tokio::select! {
            () = until_dropped => end = Ok(Outcome::Stopped),
            () = failure => {}
            () = variable_owners::until_one_execs(&owners, UNIT_POLL) => {}
            result = follow_unit => end = result.map(|()| Outcome::Over),
            result = follow_cpus => end = result.map(|()| Outcome::Over),
            () = targets.ended() => {}
            again = outdated => successor = Some(again),
            () = or_never(self.ends.map(sleep_until)) => {}
            next = self.reconfigurations.next(&self.spec, cgroup_name.as_deref()) => successor = Some(next),
        }
        // Unless a reload has asked for the change, its cause may be as old as the last look.
        let is_own_change = successor.as_ref().is_some_and(|change| change.reply.is_none());
        let unnoticed = if is_own_change { heartbeat.as_nanos() as u64 } else { 0 };
        self.ended = run.as_ref().map(|_| Clock::new().now().saturating_sub(unnoticed));
        run.iter().for_each(|run| run.stream.stopper.stop());
        if let Some(successor) = successor {
            // They may hold watchpoint slots that the successor needs.
            self.status(|status| status.counters = None);
            end = Ok(self.adopt(successor));
        }
        let Some(mut run) = run else { return end };
        let finished = match finished {
            Some(finished) => finished,
            None => (&mut run.stream.finished).await,
        };
        self.slow_to_close = run.detach();
        match finished?.context("the capture failed") {
            Err(error) if end.as_ref().is_ok_and(|outcome| *outcome == Outcome::Over) => Err(error),
            Err(error) => end.inspect(|_| log::error!("{}: {error:#}", self.reconfigurations.name)),
            Ok(_) => end,
        }
    }
}
