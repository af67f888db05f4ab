//! Opens everything that a capture needs on this host.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::config;
use super::follow::{Follower, Image};
use super::named::Named;
use super::run::Armed;
use crate::host::{cgroup_path, unit};
use crate::session::ending::Targets;
use crate::spec::event::Source;
use crate::spec::scope::{Scope, Tasks};
use crate::stat::cumulative::Counters;

/// What a job is to run.
#[derive(Clone)]
pub struct Order {
    pub config: config::Capture,
    pub named: Named,
}

impl Order {
    /// When its `duration` is over, if it begins now.
    pub fn ends(&self) -> Option<Instant> {
        Instant::now().checked_add(self.config.options.capture.scope.duration?)
    }

    pub fn has_watchpoints(&self) -> bool {
        let options = &self.config.options;
        let mut events = options.capture.events.events().chain(options.counter.iter().flatten());
        events.any(|it| matches!(it.source, Source::Watchpoint(_)))
    }

    /// What [`Prepared::new`] takes, or `None` while it has to wait for its unit.
    pub fn owners(&self) -> Result<Option<Vec<Image>>> {
        let Some(follower) = Follower::of(&self.config) else { return Ok(Some(Vec::new())) };
        scope(&self.config)?;
        Ok(Some(follower.owners(&follower.images())?).filter(|it| !it.is_empty()))
    }
}

/// A capture that is ready to run.
pub struct Prepared {
    pub armed: Option<Armed>,
    pub counters: Option<Arc<Counters>>,
    pub targets: Targets,
    pub owners: Vec<Image>,
    /// That of its unit.
    pub cgroup_name: Option<String>,
}

impl Prepared {
    /// `owners` are a unit's processes that have its named variables, if it watches any.
    pub fn new(name: &str, order: &Order, owners: &[Image], heartbeat: Duration) -> Result<Self> {
        let mut config = order.config.clone();
        order.named.narrow(&mut config.options.capture.scope)?;
        let (config, options) = (&config, &config.options);
        let mut scope = scope(config)?;
        let cgroup_name = scope.unit.clone();
        let counters =
            (!options.counter.is_empty()).then(|| Counters::open(&options.counter, &scope));
        let counters = counters.transpose()?.map(Arc::new);
        let mut pids = options.capture.scope.pid.clone();
        if !owners.is_empty() {
            pids = owners.iter().map(|&(pid, _)| pid).collect();
            scope.tasks = Tasks::Processes(pids.clone());
        }
        let targets = Targets::named(&pids, &options.capture.scope.tid)?;
        let has_events = !options.capture.selections()?.is_empty();
        let armed = has_events.then(|| Armed::new(name, config, scope, heartbeat)).transpose()?;
        order.named.confirm(&options.capture.scope)?;
        Ok(Self { armed, counters, targets, owners: owners.into(), cgroup_name })
    }

    pub fn describe(&self) -> String {
        self.armed.as_ref().map_or("counters".into(), Armed::describe)
    }
}

/// Fails if this host has no such scope.
pub fn scope(config: &config::Capture) -> Result<Scope> {
    let mut scope = config.options.capture.scope(None);
    if let Tasks::Cgroup(path) = &mut scope.tasks {
        *path = cgroup_path::find(path).with_context(|| path.display().to_string())?;
    }
    unit::resolve(&mut scope)?;
    Ok(scope)
}

/// Arms a capture and lets it go, and describes it.
pub fn try_out(name: &str, order: &Order) -> Result<String> {
    let unit = order.config.options.capture.unit.as_deref();
    let Some(owners) = order.owners()? else {
        let unit = unit.unwrap_or_default();
        return Ok(format!("it will wait for {unit}, and cannot be checked until then"));
    };
    let description = Prepared::new(name, order, &owners, Duration::ZERO)?.describe();
    Ok(Vec::from_iter([description].into_iter().chain(unit.and_then(unit::absence))).join("; "))
}
