//! Keeps one capture going, through failures, restarts of its unit and changes.

use std::future::pending;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::follow::{self, Follower, Image};
use super::handover::Inbox;
use super::job::Setting;
use super::named::AllEnded;
use super::prepared::{self, Order, Prepared};
use super::run::Run;
use super::view::{State, Status};
use crate::capture::Clock;
use crate::host::unit;
use crate::session::ending::or_never;
use crate::session::refusal;
use crate::sys::heap;

/// A module may be loaded, or a cgroup made, at any time.
const RETRY: Duration = Duration::from_secs(60);
const UNIT_POLL: Duration = Duration::from_secs(1);
/// A unit that has just stopped, or is starting, is looked at more often.
const FIRST_POLL: Duration = Duration::from_millis(50);

pub struct Change {
    pub order: Order,
    /// Dropped once the order is in force. It is sent the reason for a refusal.
    pub unsettled: Option<oneshot::Sender<String>>,
}

/// Why a run, or a wait, is at an end.
#[derive(PartialEq)]
enum End {
    Over,
    Stopped,
    Changed,
}

pub struct Work {
    order: Order,
    inbox: Inbox,
    levels: watch::Receiver<u8>,
    unsettled: Option<oneshot::Sender<String>>,
    /// What to return to if a changed order cannot be armed after all, and then the reason.
    fallback: Option<(Order, Option<Instant>)>,
    refusal: Option<String>,
    slow_to_close: Vec<OwnedFd>,
    /// When the last run ended, on the programs' clock.
    ended: Option<u64>,
    /// When its `duration` is over.
    ends: Option<Instant>,
}

impl Work {
    pub fn new(
        name: &str,
        Change { order, unsettled }: Change,
        setting: Setting,
        levels: watch::Receiver<u8>,
        changes: mpsc::UnboundedReceiver<Change>,
    ) -> Self {
        Self {
            ends: order.ends(),
            order,
            inbox: Inbox { name: name.into(), setting, changes },
            levels,
            unsettled,
            fallback: None,
            refusal: None,
            slow_to_close: Vec::new(),
            ended: None,
        }
    }

    pub async fn until_stopped(&mut self) {
        loop {
            let result = match Follower::of(&self.order.config) {
                Some(follower) => match prepared::scope(&self.order.config) {
                    Ok(_) => Ok(self.follow(&follower).await),
                    Err(error) => Err(error),
                },
                None => self.once(&[]).await,
            };
            let pause = match result {
                Ok(End::Stopped) => return,
                Ok(End::Changed) => continue,
                Ok(End::Over) => {
                    self.report(State::Ended, "its duration or its processes are over".into());
                    None
                }
                Err(error) if error.is::<AllEnded>() => {
                    self.report(State::Ended, error.to_string());
                    None
                }
                Err(error) => {
                    self.report(State::Disabled, refusal::describe(&error));
                    Some(RETRY)
                }
            };
            match self.rest(pause).await {
                End::Stopped => return,
                End::Over => self.ends = self.order.ends(),
                End::Changed => {}
            }
        }
    }

    /// Runs the capture anew for each life of a unit, since its variables move. Looking for them
    /// is costly, so it is repeated less and less while the unit's processes stay the same.
    async fn follow(&mut self, follower: &Follower) -> End {
        let (mut seen, mut pause, mut due) = (Vec::new(), FIRST_POLL, Instant::now());
        loop {
            let images = follower.images();
            if images != seen {
                (seen, pause, due) = (images, FIRST_POLL, Instant::now());
            }
            if due <= Instant::now() {
                (due, pause) = (Instant::now() + pause, RETRY.min(2 * pause));
                match follower.owners(&seen) {
                    Err(error) => self.report(State::Waiting, refusal::describe(&error)),
                    Ok(owners) if owners.is_empty() => {
                        let idle = || format!("{} has no process", follower.unit);
                        let reason = unit::absence(&follower.unit).unwrap_or_else(idle);
                        self.report(State::Waiting, reason);
                    }
                    Ok(owners) => match self.once(&owners).await {
                        Ok(End::Over) => pause = FIRST_POLL,
                        Ok(end) => return end,
                        Err(error) => self.report(State::Disabled, refusal::describe(&error)),
                    },
                }
            }
            if self.ends.is_some_and(|ends| ends <= Instant::now()) {
                return End::Over;
            }
            match self.rest(Some((pause / 2).min(UNIT_POLL))).await {
                End::Over => {}
                end => return end,
            }
        }
    }

    async fn rest(&mut self, time: Option<Duration>) -> End {
        self.slow_to_close.clear();
        heap::trim();
        let successor = tokio::select! {
            () = or_never(time.map(sleep)) => return End::Over,
            () = async { while self.levels.changed().await.is_ok() {} } => return End::Stopped,
            successor = self.inbox.next(&self.order, None) => successor,
        };
        self.adopt(successor)
    }

    fn adopt(&mut self, change: Change) -> End {
        let old = (std::mem::replace(&mut self.order, change.order), self.ends);
        // Only a reload has someone waiting, and only it begins the `duration` anew.
        if change.unsettled.is_some() {
            (self.ends, self.fallback) = (self.order.ends(), Some(old));
        }
        self.unsettled = change.unsettled;
        End::Changed
    }

    fn status(&self, change: impl FnOnce(&mut Status)) {
        let Inbox { name, setting, .. } = &self.inbox;
        change(setting.shared.lock().captures.entry(name.clone()).or_default());
    }

    /// Logs only a change.
    fn report(&mut self, state: State, reason: String) {
        let mut is_new = false;
        self.status(|status| {
            is_new = (status.state, &status.reason) != (state, &reason);
            (status.state, status.stalled) = (state, false);
            status.reason.clone_from(&reason);
        });
        let level = if state == State::Disabled { log::Level::Error } else { log::Level::Info };
        if is_new {
            log::log!(level, "{}: {}: {reason}", self.inbox.name, <&str>::from(state));
        }
        self.fallback = None;
        if let (Some(unsettled), Some(refusal)) = (self.unsettled.take(), self.refusal.take()) {
            let _ = unsettled.send(refusal);
        }
    }

    /// Runs the capture until it ends or is told to.
    async fn once(&mut self, owners: &[Image]) -> Result<End> {
        match (self.inbox.arm(&self.order, owners), self.fallback.take()) {
            (Err(error), Some(old)) => {
                ((self.order, self.ends), self.refusal) = (old, Some(refusal::describe(&error)));
                Ok(End::Changed)
            }
            (prepared, _) => self.run(prepared?).await,
        }
    }

    async fn run(&mut self, prepared: Prepared) -> Result<End> {
        let description = prepared.describe();
        let Prepared { armed, counters, targets, owners, cgroup_name } = prepared;
        let mut run = armed.map(|it| it.start(self.ended)).transpose()?;
        heap::trim();
        let view = run.as_ref().map(|run| run.view.clone());
        let (capture, Inbox { name, setting, .. }) =
            (&self.order.config.options.capture, &self.inbox);
        setting.shared.lock().show(name, view.clone());
        self.status(|status| {
            status.counters = counters.clone();
            status.fails_on_loss = capture.fail_on_loss;
        });
        if let Some(absence) = capture.unit.as_deref().and_then(unit::absence) {
            log::warn!("{name}: {absence}");
        }
        let heartbeat = setting.heartbeat;
        self.report(State::Running, description);
        self.slow_to_close.clear();

        let obey = async {
            loop {
                let level = *self.levels.borrow_and_update();
                view.iter().for_each(|view| view.gauges.pulse.debug.store(level, Relaxed));
                if self.levels.changed().await.is_err() {
                    break;
                }
            }
        };
        let follow_unit = or_never(counters.as_ref().map(|it| it.follow_unit()));
        let follow_cpus = or_never(counters.as_ref().map(|it| it.follow_cpus(heartbeat)));
        let outdated = async {
            or_never(view.as_ref().map(|view| view.gauges.pulse.outdated.notified())).await;
            Change { order: self.order.clone(), unsettled: None }
        };
        let mut finished = None;
        let failure = async {
            let Some(Run { stream, .. }) = &mut run else { return pending().await };
            finished = Some((&mut stream.finished).await);
        };
        let (mut end, mut successor) = (Ok(End::Over), None);
        tokio::select! {
            () = obey => end = Ok(End::Stopped),
            () = failure => {}
            () = follow::until_one_execs(&owners, UNIT_POLL) => {}
            result = follow_unit => end = result.map(|()| End::Over),
            result = follow_cpus => end = result.map(|()| End::Over),
            () = targets.ended() => {}
            again = outdated => successor = Some(again),
            () = or_never(self.ends.map(sleep_until)) => {}
            next = self.inbox.next(&self.order, cgroup_name.as_deref()) => successor = Some(next),
        }
        // Unless a reload has asked for the change, its cause may be as old as the last look.
        let is_own_change = successor.as_ref().is_some_and(|change| change.unsettled.is_none());
        let unnoticed = if is_own_change { heartbeat.as_nanos() as u64 } else { 0 };
        self.ended = run.as_ref().map(|_| Clock::new().now().saturating_sub(unnoticed));
        run.iter().for_each(|run| run.stream.stopper.stop());
        if let Some(successor) = successor {
            // They may hold watch slots that the successor needs.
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
            Err(error) if end.as_ref().is_ok_and(|it| *it == End::Over) => Err(error),
            Err(error) => end.inspect(|_| log::error!("{}: {error:#}", self.inbox.name)),
            Ok(_) => end,
        }
    }
}
