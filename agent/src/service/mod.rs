//! The service: runs the captures of a configuration file until it is told to stop. Each capture in
//! the `config` has a `supervisor`, which arms a `pipeline` that feeds each `output`. Supervisors
//! publish their `status`, which `metrics`, `http` and the `watchdog` read.

mod config;
mod http;
mod metrics;
mod output;
mod pipeline;
mod status;
mod supervisor;
mod watchdog;

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use self::config::Config;
use self::http::Server;
use self::output::QueueItem;
use self::status::{CaptureState, SharedStatus};
use self::supervisor::arm::CaptureSpec;
use self::supervisor::pinned_ids::PinnedIds;
use self::supervisor::reconfigure::SupervisorContext;
use self::supervisor::{SupervisorHandle, arm, pinned_ids};
use crate::capture;
use crate::diagnose::error_chain;
use crate::sys::heap;

/// Most of a capture's start is the kernel's verifier, which runs on the caller's CPU.
const ARMED_AT_ONCE: usize = 4;

/// Arms each capture and lets it go again. Returns a line about each that can run here.
pub fn check(path: &Path, mut report: impl FnMut(String)) -> Result<()> {
    // Loading may change the working directory.
    let absolute = std::path::absolute(path)?;
    let (config, written) = (Config::load_to_check(path)?, pinned_ids::last_change(&absolute)?);
    let _preloaded = capture::preload();
    let mut failed = 0;
    for (name, capture) in &config.captures {
        let spec = CaptureSpec {
            config: capture.clone(),
            pinned_ids: PinnedIds::default().updated(capture, written),
        };
        match arm::dry_run(name, &spec) {
            Ok(description) => report(format!("{name}: ok: {description}")),
            Err(error) => {
                log::error!("{name}: {}", error_chain::describe(&error));
                failed += 1;
            }
        }
    }
    let all = config.captures.len();
    ensure!(
        failed == 0,
        "the file is valid, but this host cannot run {failed} of its {all} captures"
    );
    Ok(())
}

pub async fn serve(path: &Path) -> Result<()> {
    let [terminate, interrupt, hangup, user] = [
        SignalKind::terminate(),
        SignalKind::interrupt(),
        SignalKind::hangup(),
        SignalKind::user_defined1(),
    ]
    .map(signal);
    let (mut terminate, mut interrupt, mut hangup, mut user) =
        (terminate?, interrupt?, hangup?, user?);
    let context = SupervisorContext {
        shared: SharedStatus::default(),
        heartbeat: watchdog::tick(),
        arming: Arc::new(Semaphore::new(ARMED_AT_ONCE)),
    };
    let mut service = Service { context, supervisors: BTreeMap::new(), server: None };
    service.apply(path).await?;
    service.announce("ready");
    tokio::spawn(watchdog::watch(service.context.shared.clone()));
    loop {
        tokio::select! {
            biased;
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => service.reload(path).await,
            _ = user.recv() => service.take_snapshots(),
        }
    }
    watchdog::notify(&[NotifyState::Stopping]);
    service.stop_captures(|_, _| true).await;
    log::info!("stopped: {}", watchdog::losses(&service.context.shared.overview()));
    Ok(())
}

struct Service {
    context: SupervisorContext,
    supervisors: BTreeMap<String, SupervisorHandle>,
    server: Option<Server>,
}

impl Service {
    fn announce(&self, what: &str) {
        let line = watchdog::status_line(&self.context.shared.overview(), None);
        log::info!("{what}: {line}");
        watchdog::notify(&[NotifyState::Status(&line), NotifyState::Ready]);
    }

    async fn reload(&mut self, path: &Path) {
        let now = NotifyState::monotonic_usec_now();
        watchdog::notify(&Vec::from_iter([NotifyState::Reloading].into_iter().chain(now)));
        let result = self.apply(path).await;
        let is_whole =
            result.inspect_err(|error| log::error!("not reloading: {error:#}")).unwrap_or(false);
        {
            let mut overview = self.context.shared.lock();
            (overview.reloads, overview.refused) = (overview.reloads + 1, !is_whole);
        }
        self.announce(if is_whole { "reloaded" } else { "carrying on" });
    }

    /// Brings the captures in line with the file, and leaves the unchanged ones alone. Returns
    /// whether every change was made.
    async fn apply(&mut self, path: &Path) -> Result<bool> {
        let (config, written) = (Config::load(path)?, pinned_ids::last_change(path)?);
        let shared = self.context.shared.clone();
        if config.listen != self.server.as_ref().map(|server| server.address) {
            Server::replace(&mut self.server, config.listen, &shared).await?;
        }
        let spec = |(name, config): (String, _)| {
            let known = self
                .supervisors
                .get(&name)
                .map(|supervisor| supervisor.spec.pinned_ids.clone())
                .unwrap_or_default();
            (name, CaptureSpec { pinned_ids: known.updated(&config, written), config })
        };
        let specs = BTreeMap::from_iter(config.captures.into_iter().map(spec));
        let states = shared.overview().captures;
        self.stop_captures(|name, _| {
            let is_alive = |state| matches!(state, CaptureState::Running | CaptureState::Waiting);
            !specs.contains_key(name)
                || !states.get(name).is_some_and(|status| is_alive(status.state))
        })
        .await;
        for name in states.into_keys().filter(|name| !self.supervisors.contains_key(name)) {
            shared.lock().remove(&name);
        }
        // The captures share one parsing of the eBPF object and of the kernel's types.
        let preloaded = capture::preload();
        let (mut is_whole, mut starting) = (true, VecDeque::new());
        for (name, spec) in specs {
            let Some(supervisor) = self.supervisors.get_mut(&name) else {
                // Watchpoints get their slots in order, and later captures share the first one's tables.
                let is_awaited = spec.has_watchpoints() || self.supervisors.is_empty();
                let mut supervisor = SupervisorHandle::start(&name, spec, self.context.clone())?;
                starting.extend(supervisor.started.take());
                self.supervisors.insert(name, supervisor);
                let unawaited = if is_awaited { 0 } else { ARMED_AT_ONCE };
                for started in starting.drain(..starting.len().saturating_sub(unawaited)) {
                    let _ = started.await;
                }
                continue;
            };
            supervisor.debug.send_replace(spec.config.options.capture.queue_debug);
            if spec.config.identity != supervisor.spec.config.identity
                && let Err(reason) = supervisor.change(spec).await
            {
                log::error!("not reloading {name}, which goes on as it was: {reason}");
                is_whole = false;
            }
        }
        for started in starting {
            let _ = started.await;
        }
        drop(preloaded);
        heap::trim();
        Ok(is_whole)
    }

    /// Stops the chosen captures, which drain side by side.
    async fn stop_captures(&mut self, mut which: impl FnMut(&String, &SupervisorHandle) -> bool) {
        let chosen = self.supervisors.extract_if(.., |name, supervisor| which(name, supervisor));
        for stopped in Vec::from_iter(chosen.map(|(_, supervisor)| supervisor.stop())) {
            let _ = stopped.await;
        }
    }

    fn take_snapshots(&self) {
        for stats in
            self.context.shared.overview().captures.values().filter_map(|status| status.running())
        {
            stats.queues.iter().for_each(|queue| queue.append(QueueItem::Trigger));
        }
    }
}
