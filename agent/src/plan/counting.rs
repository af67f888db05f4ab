//! Plans a count: from an event of any kind to the counters that make up its rows.

use std::ffi::CString;

use anyhow::{Context, Result, bail, ensure};
use tripline_stream::filter;
use tripline_stream::filter::Expression;
use tripline_stream::model::catalog::{EventKind, EventType};

use super::resolve::counter::Counter;
use super::resolve::{Resolved, Resolver, watchpoint};
use crate::host::kernel::pmu::{Pmu, Pmus};
use crate::perf::Request;
use crate::spec::Usage;
use crate::spec::event::{EventSpec, SourceSpec};
use crate::spec::scope::Scope;

/// A row of `stat`, with the counters that add up to it.
pub struct PlannedCount {
    pub name: String,
    /// This is empty for a variable, which has to be located in each process.
    pub counters: Vec<Counter>,
    /// A filter in the kernel's syntax.
    pub filter: Option<CString>,
}

pub struct CountPlanner<'a> {
    resolver: Resolver<'a>,
    scope: &'a Scope,
    shared_filters: Vec<Expression>,
    /// The tracepoints so far, of which each shared filter must fit at least one.
    tracepoints: Vec<EventType>,
}

impl<'a> CountPlanner<'a> {
    pub fn new(scope: &'a Scope, pmus: &'a Pmus, shared_filters: Vec<Expression>) -> Self {
        let resolver = Resolver::new(scope, pmus);
        Self { resolver, scope, shared_filters, tracepoints: Vec::new() }
    }

    pub fn plan(&mut self, spec: &EventSpec, filters: &[Expression]) -> Result<Vec<PlannedCount>> {
        self.check_usage(spec, filters)?;
        let label = spec.label();
        let row = |name, counters| PlannedCount { name, counters, filter: None };
        let requests = match self.resolver.resolve(spec)? {
            Resolved::Tracepoints { matches, .. } => {
                let mut rows = Vec::new();
                for (name, found) in matches {
                    let request = Request::tracepoint(&found.event.name, found.id.into());
                    let request = Request { event: name.clone(), ..request };
                    let counters = vec![Counter::new(request.modifiers(spec.modifiers))];
                    let filter = filter::for_counting(&found.event, filters, &self.shared_filters)?;
                    let filter = filter.map(CString::new).transpose()?;
                    rows.push(PlannedCount { name, counters, filter });
                    self.tracepoints.push(found.event);
                }
                return Ok(rows);
            }
            Resolved::Counters(counters) => {
                // The boxes of an uncore PMU add up to one row, but each kind of core has its own.
                if counters.iter().all(|counter| counter.pmu.as_ref().is_some_and(Pmu::is_uncore)) {
                    return Ok(vec![row(label.into(), counters)]);
                }
                let alone = |counter: Counter| row(counter.request.event.clone(), vec![counter]);
                return Ok(counters.into_iter().map(alone).collect());
            }
            Resolved::Synthetic(_) => {
                bail!("only a trace can count {label}: use `trace --format summary`")
            }
            Resolved::Watchpoint(watched) => watchpoint::counters(spec, watched, self.scope)?,
            Resolved::Probe(probe) => {
                probe.announce(label);
                probe.counters().with_context(|| format!("cannot probe {label}"))?
            }
        };
        Ok(vec![row(label.into(), requests.into_iter().map(Counter::new).collect())])
    }

    pub fn check_shared_filters(&self) -> Result<(), filter::Error> {
        self.shared_filters
            .iter()
            .try_for_each(|filter| filter.check_applies(self.tracepoints.iter()))
    }

    /// Refuses what can be traced but not counted, before anything is looked up.
    fn check_usage(&self, spec: &EventSpec, filters: &[Expression]) -> Result<()> {
        let label = spec.label();
        let fieldless =
            EventType { name: label.into(), kind: EventKind::Sampled, fields: Vec::new() };
        let is_filtered = !filters.is_empty()
            || self.shared_filters.iter().any(|filter| filter.applies_to(&fieldless));
        ensure!(
            !is_filtered || matches!(spec.source, SourceSpec::Tracepoint { .. }),
            Usage(format!("only tracepoints are counted through a filter, and {label} is not one"))
        );
        // `perf_uprobe_init` would read the probe's name again at each fork, and fail the fork.
        ensure!(
            !spec.source.is_probe() || self.scope.is_per_cpu() || !self.scope.inherit,
            Usage(format!(
                "{label} cannot follow new threads and children: add --no-inherit, or use --cgroup or -a"
            ))
        );
        Ok(())
    }
}
