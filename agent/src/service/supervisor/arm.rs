//! Opens everything that a capture needs on this host.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::pinned_ids::PinnedIds;
use super::variable_owners::{Image, OwnerFinder};
use crate::host::cgroup;
use crate::host::cgroup::unit;
use crate::service::config;
use crate::service::pipeline::ArmedPipeline;
use crate::spec::event::SourceSpec;
use crate::spec::scope::{Scope, Tasks};
use crate::stat::cumulative::CumulativeCounters;
use crate::workload::targets::Targets;

/// What a supervisor is to run.
#[derive(Clone)]
pub struct CaptureSpec {
    pub config: config::CaptureConfig,
    pub pinned_ids: PinnedIds,
}

impl CaptureSpec {
    /// When its `duration` is over, if it begins now.
    pub fn ends(&self) -> Option<Instant> {
        Instant::now().checked_add(self.config.options.capture.scope.duration?)
    }

    pub fn has_watchpoints(&self) -> bool {
        let options = &self.config.options;
        let mut events = options.capture.events.events().chain(options.counter.iter().flatten());
        events.any(|event| matches!(event.source, SourceSpec::Watchpoint(_)))
    }

    /// The processes that have its named variables, or `None` while it has to wait for its unit.
    pub fn owners(&self) -> Result<Option<Vec<Image>>> {
        let Some(finder) = OwnerFinder::of(&self.config) else { return Ok(Some(Vec::new())) };
        scope(&self.config)?;
        Ok(Some(finder.owners(&finder.images())?).filter(|owners| !owners.is_empty()))
    }
}

/// A capture that is ready to run.
pub struct ArmedCapture {
    pub armed: Option<ArmedPipeline>,
    pub counters: Option<Arc<CumulativeCounters>>,
    pub targets: Targets,
    pub owners: Vec<Image>,
    /// The name of its unit's cgroup.
    pub cgroup_name: Option<String>,
}

impl ArmedCapture {
    /// `owners` are a unit's processes that have its named variables, if it watches any.
    pub fn new(
        name: &str,
        spec: &CaptureSpec,
        owners: &[Image],
        heartbeat: Duration,
    ) -> Result<Self> {
        let mut config = spec.config.clone();
        spec.pinned_ids.narrow(&mut config.options.capture.scope)?;
        let (config, options) = (&config, &config.options);
        let mut scope = scope(config)?;
        let cgroup_name = scope.unit.clone();
        let counters = (!options.counter.is_empty())
            .then(|| CumulativeCounters::open(&options.counter, &scope));
        let counters = counters.transpose()?.map(Arc::new);
        let mut pids = options.capture.scope.pid.clone();
        if !owners.is_empty() {
            pids = owners.iter().map(|&(pid, _)| pid).collect();
            scope.tasks = Tasks::Processes(pids.clone());
        }
        let targets = Targets::named(&pids, &options.capture.scope.tid)?;
        let has_events = !options.capture.selections()?.is_empty();
        let armed =
            has_events.then(|| ArmedPipeline::new(name, config, scope, heartbeat)).transpose()?;
        spec.pinned_ids.confirm(&options.capture.scope)?;
        Ok(Self { armed, counters, targets, owners: owners.into(), cgroup_name })
    }

    pub fn describe(&self) -> String {
        self.armed.as_ref().map_or("counters".into(), ArmedPipeline::describe)
    }
}

/// Resolves a capture's scope, and fails if this host has no such scope.
pub fn scope(config: &config::CaptureConfig) -> Result<Scope> {
    let mut scope = config.options.capture.scope(None);
    if let Tasks::Cgroup(path) = &mut scope.tasks {
        *path = cgroup::find(path).with_context(|| path.display().to_string())?;
    }
    unit::resolve(&mut scope)?;
    Ok(scope)
}

/// Arms a capture and lets it go, and describes it.
pub fn dry_run(name: &str, spec: &CaptureSpec) -> Result<String> {
    let unit = spec.config.options.capture.unit.as_deref();
    let Some(owners) = spec.owners()? else {
        let unit = unit.unwrap_or_default();
        return Ok(format!("it will wait for {unit}, and cannot be checked until then"));
    };
    let description = ArmedCapture::new(name, spec, &owners, Duration::ZERO)?.describe();
    Ok(Vec::from_iter([description].into_iter().chain(unit.and_then(unit::absence))).join("; "))
}
