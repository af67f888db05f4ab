//! The service: runs the captures of a configuration file until it is told to stop.

mod config;
mod fanout;
mod follow;
mod handover;
mod http;
mod job;
mod metrics;
mod named;
mod output;
mod prepared;
mod run;
mod view;
mod watchdog;
mod work;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use self::config::Config;
use self::http::Server;
use self::job::{Job, Setting};
use self::named::Named;
use self::output::Item;
use self::prepared::Order;
use self::view::{Shared, State};
use crate::session::refusal;

/// Arms each capture and lets it go again. Returns a line about each that can run here.
pub fn check(path: &Path, mut report: impl FnMut(String)) -> Result<()> {
    // Loading may change the working directory.
    let absolute = std::path::absolute(path)?;
    let (config, written) = (Config::load_to_check(path)?, named::last_change(&absolute)?);
    let mut failed = 0;
    for (name, capture) in &config.captures {
        let order =
            Order { config: capture.clone(), named: Named::default().updated(capture, written) };
        match prepared::try_out(name, &order) {
            Ok(description) => report(format!("{name}: ok: {description}")),
            Err(error) => {
                log::error!("{name}: {}", refusal::describe(&error));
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
    let setting = Setting {
        shared: Shared::default(),
        heartbeat: watchdog::tick(),
        turn: Default::default(),
    };
    let mut service = Service { setting, jobs: BTreeMap::new(), server: None };
    service.apply(path).await?;
    service.announce("ready");
    tokio::spawn(watchdog::watch(service.setting.shared.clone()));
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
    service.stop_jobs(|_, _| true).await;
    log::info!("stopped: {}", watchdog::losses(&service.setting.shared.overview()));
    Ok(())
}

struct Service {
    setting: Setting,
    jobs: BTreeMap<String, Job>,
    server: Option<Server>,
}

impl Service {
    fn announce(&self, what: &str) {
        let line = watchdog::status_line(&self.setting.shared.overview(), None);
        log::info!("{what}: {line}");
        watchdog::notify(&[NotifyState::Status(&line), NotifyState::Ready]);
    }

    async fn reload(&mut self, path: &Path) {
        let now = NotifyState::monotonic_usec_now();
        watchdog::notify(&Vec::from_iter([NotifyState::Reloading].into_iter().chain(now)));
        let result = self.apply(path).await;
        let is_whole =
            result.inspect_err(|it| log::error!("not reloading: {it:#}")).unwrap_or(false);
        {
            let mut overview = self.setting.shared.lock();
            (overview.reloads, overview.refused) = (overview.reloads + 1, !is_whole);
        }
        self.announce(if is_whole { "reloaded" } else { "carrying on" });
    }

    /// A capture that has not changed is not touched. Returns whether every change was made.
    async fn apply(&mut self, path: &Path) -> Result<bool> {
        let (config, written) = (Config::load(path)?, named::last_change(path)?);
        let shared = self.setting.shared.clone();
        if config.listen != self.server.as_ref().map(|it| it.address) {
            Server::replace(&mut self.server, config.listen, &shared).await?;
        }
        let order = |(name, config): (String, _)| {
            let known = self.jobs.get(&name).map(|it| it.order.named.clone()).unwrap_or_default();
            (name, Order { named: known.updated(&config, written), config })
        };
        let orders = BTreeMap::from_iter(config.captures.into_iter().map(order));
        let states = shared.overview().captures;
        self.stop_jobs(|name, _| {
            let is_alive = |state| matches!(state, State::Running | State::Waiting);
            !orders.contains_key(name) || !states.get(name).is_some_and(|it| is_alive(it.state))
        })
        .await;
        for name in states.into_keys().filter(|name| !self.jobs.contains_key(name)) {
            shared.lock().remove(&name);
        }
        let mut is_whole = true;
        for (name, order) in orders {
            let Some(job) = self.jobs.get_mut(&name) else {
                let job = Job::start(&name, order, self.setting.clone())?;
                self.jobs.entry(name).or_insert(job).settled().await;
                continue;
            };
            job.debug.send_replace(order.config.options.capture.queue_debug);
            if order.config.identity != job.order.config.identity
                && let Err(reason) = job.change(order).await
            {
                log::error!("not reloading {name}, which goes on as it was: {reason}");
                is_whole = false;
            }
        }
        Ok(is_whole)
    }

    /// They drain side by side.
    async fn stop_jobs(&mut self, mut which: impl FnMut(&String, &Job) -> bool) {
        let chosen = self.jobs.extract_if(.., |name, job| which(name, job));
        for stopped in Vec::from_iter(chosen.map(|(_, job)| job.stop())) {
            let _ = stopped.await;
        }
    }

    fn take_snapshots(&self) {
        for view in self.setting.shared.overview().captures.values().filter_map(|it| it.running()) {
            view.queues.iter().for_each(|queue| queue.append(Item::Trigger));
        }
    }
}
