//! Keeps one capture going, on a thread of its own: arming can take long, and so can closing.

use std::convert::Infallible;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::config;
use super::follow::{self, Follower, Image};
use super::prepared::Prepared;
use super::run::Run;
use super::view::{Shared, State, Status};
use crate::capture::Clock;
use crate::session::ending::or_never;
use crate::session::refusal;
use crate::sys::heap;

/// A module may be loaded, or a cgroup made, at any time.
const RETRY: Duration = Duration::from_secs(60);
const UNIT_POLL: Duration = Duration::from_secs(1);
/// A unit that has just stopped, or is starting, is looked at more often.
const FIRST_POLL: Duration = Duration::from_millis(50);

/// What all jobs share.
#[derive(Clone)]
pub struct Setting {
    pub shared: Shared,
    pub heartbeat: Duration,
    /// Held while arming, which takes more memory than anything else.
    pub turn: Arc<Mutex<()>>,
}

pub struct Job {
    pub identity: Vec<String>,
    /// The level of `queue-debug`. Dropping it stops the job.
    pub debug: watch::Sender<u8>,
    /// Closes once the job is running, or knows why not.
    settled: Option<oneshot::Receiver<Infallible>>,
    /// Closes once its outputs are flushed.
    stopped: oneshot::Receiver<Infallible>,
}

impl Job {
    pub fn start(name: &str, config: config::Capture, setting: Setting) -> io::Result<Self> {
        let (debug, orders) = watch::channel(config.options.capture.queue_debug);
        let ((unsettled, settled), (alive, stopped)) = (oneshot::channel(), oneshot::channel());
        let job =
            Self { identity: config.identity.clone(), debug, settled: Some(settled), stopped };
        let (name, unsettled) = (name.to_owned(), Some(unsettled));
        let mut work = Work {
            name,
            config,
            setting,
            orders,
            unsettled,
            ended: None,
            ends: None,
            slow_to_close: Vec::new(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        thread::Builder::new().name("tripline-job".into()).spawn(move || {
            runtime.block_on(work.until_stopped());
            drop(alive);
        })?;
        Ok(job)
    }

    pub async fn settled(&mut self) {
        if let Some(settled) = self.settled.take() {
            let _ = settled.await;
        }
    }

    /// Tells it to stop now. The result is ready once it has.
    pub fn stop(self) -> oneshot::Receiver<Infallible> {
        self.stopped
    }
}

struct Work {
    name: String,
    config: config::Capture,
    setting: Setting,
    orders: watch::Receiver<u8>,
    unsettled: Option<oneshot::Sender<Infallible>>,
    slow_to_close: Vec<OwnedFd>,
    /// When the last run ended, on the programs' clock.
    ended: Option<u64>,
    /// When its `duration` is over.
    ends: Option<Instant>,
}

impl Work {
    async fn until_stopped(&mut self) {
        let follower = Follower::of(&self.config);
        loop {
            let duration = self.config.options.capture.scope.duration;
            self.ends = duration.map(|duration| Instant::now() + duration);
            let result = match &follower {
                Some(follower) => self.follow(follower).await,
                None => self.once(&[]).await,
            };
            let pause = match result {
                Ok(()) if self.is_stopped() => return,
                Ok(()) => {
                    self.report(State::Ended, "its duration or its processes are over".into());
                    None
                }
                Err(error) => {
                    self.report(State::Disabled, refusal::describe(&error));
                    Some(RETRY)
                }
            };
            if !self.rest(pause).await {
                return;
            }
        }
    }

    /// Runs the capture anew for each life of a unit, since its variables move. Looking for them
    /// is costly, so it is repeated less and less while the unit's processes stay the same.
    async fn follow(&mut self, follower: &Follower) -> Result<()> {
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
                        self.report(State::Waiting, format!("{} is not running", follower.unit));
                    }
                    Ok(owners) => match self.once(&owners).await {
                        Ok(()) if self.is_stopped() => return Ok(()),
                        Ok(()) => pause = FIRST_POLL,
                        Err(error) => self.report(State::Disabled, refusal::describe(&error)),
                    },
                }
            }
            let is_over = self.ends.is_some_and(|ends| ends <= Instant::now());
            if is_over || !self.rest(Some((pause / 2).min(UNIT_POLL))).await {
                return Ok(());
            }
        }
    }

    fn is_stopped(&self) -> bool {
        self.orders.has_changed().is_err()
    }

    /// Returns false as soon as the job is stopped.
    async fn rest(&mut self, time: Option<Duration>) -> bool {
        self.slow_to_close.clear();
        heap::trim();
        tokio::select! {
            () = or_never(time.map(sleep)) => true,
            () = async { while self.orders.changed().await.is_ok() {} } => false,
        }
    }

    fn status(&self, change: impl FnOnce(&mut Status)) {
        change(self.setting.shared.lock().captures.entry(self.name.clone()).or_default());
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
            log::log!(level, "{}: {}: {reason}", self.name, <&str>::from(state));
        }
        self.unsettled = None;
    }

    /// Runs the capture until it ends or is told to.
    async fn once(&mut self, owners: &[Image]) -> Result<()> {
        let prepared = {
            let _turn = self.setting.turn.lock();
            Prepared::new(&self.name, &self.config, owners, self.setting.heartbeat)?
        };
        let description = prepared.describe();
        let Prepared { armed, counters, targets } = prepared;
        let mut run = armed.map(|it| it.start(self.ended)).transpose()?;
        heap::trim();
        let view = run.as_ref().map(|run| run.view.clone());
        let capture = &self.config.options.capture;
        let ends = self.ends;
        self.setting.shared.lock().show(&self.name, view.clone());
        self.status(|status| {
            status.counters = counters.clone();
            status.fails_on_loss = capture.fail_on_loss;
        });
        self.report(State::Running, description);

        let obey = async {
            loop {
                let level = *self.orders.borrow_and_update();
                view.iter().for_each(|view| view.gauges.pulse.debug.store(level, Relaxed));
                if self.orders.changed().await.is_err() {
                    break;
                }
            }
        };
        let an_owner_execs = async {
            let runs_another = |&(pid, program): &Image| {
                follow::image(pid).1.is_some_and(|now| Some(now) != program)
            };
            while !owners.iter().any(runs_another) {
                or_never((!owners.is_empty()).then(|| sleep(UNIT_POLL))).await;
            }
        };
        let follow_unit = or_never(counters.as_ref().map(|it| it.follow_unit()));
        let heartbeat = self.setting.heartbeat;
        let follow_cpus = or_never(counters.as_ref().map(|it| it.follow_cpus(heartbeat)));
        let mut finished = None;
        let failure = async {
            let Some(Run { stream, .. }) = &mut run else { return pending().await };
            finished = Some((&mut stream.finished).await);
        };
        let mut followed = Ok(());
        tokio::select! {
            () = obey => {}
            () = failure => {}
            () = an_owner_execs => {}
            result = follow_unit => followed = result,
            result = follow_cpus => followed = result,
            () = targets.ended() => {}
            () = or_never(ends.map(sleep_until)) => {}
        }
        let Some(mut run) = run else { return followed };
        self.ended = Some(Clock::new().now());
        run.stream.stopper.stop();
        let finished = match finished {
            Some(finished) => finished,
            None => (&mut run.stream.finished).await,
        };
        self.slow_to_close = run.detach();
        finished?.context("the capture failed").and(followed)
    }
}
