//! Opens everything that a capture needs on this host.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::config;
use super::counters::Counters;
use super::follow::{Follower, Image};
use super::run::Armed;
use crate::host::cgroup_path;
use crate::model::scope::{Scope, Tasks};
use crate::session::ending::Targets;

/// A capture that is ready to run.
pub struct Prepared {
    pub armed: Option<Armed>,
    pub counters: Option<Arc<Counters>>,
    pub targets: Targets,
}

impl Prepared {
    /// `owners` are a unit's processes that have its named variables, if it watches any.
    pub fn new(
        name: &str,
        config: &config::Capture,
        owners: &[Image],
        heartbeat: Duration,
    ) -> Result<Self> {
        let options = &config.options;
        let mut scope = scope(config)?;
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
        Ok(Self { armed, counters, targets })
    }

    pub fn describe(&self) -> String {
        self.armed.as_ref().map_or("counters".into(), Armed::describe)
    }
}

fn scope(config: &config::Capture) -> Result<Scope> {
    let mut scope = config.options.capture.scope(None);
    if let Tasks::Cgroup(path) = &mut scope.tasks {
        *path = cgroup_path::find(path).with_context(|| path.display().to_string())?;
    }
    Ok(scope)
}

/// Arms a capture and lets it go, and describes it.
pub fn try_out(name: &str, config: &config::Capture) -> Result<String> {
    let mut owners = Vec::new();
    if let Some(follower) = Follower::of(config) {
        owners = follower.owners(&follower.images())?;
        if owners.is_empty() {
            return Ok(format!(
                "it will wait for {}, and cannot be checked until then",
                follower.unit
            ));
        }
    }
    Ok(Prepared::new(name, config, &owners, Duration::ZERO)?.describe())
}
