//! From an event of any kind to the counters that make up its rows.

use std::ffi::CString;

use anyhow::{Context, Result, bail, ensure};
use tripline_stream::filter;
use tripline_stream::filter::Expression;
use tripline_stream::model::catalog::{EventKind, EventType};

use crate::host::pmu::Pmus;
use crate::host::tracefs::Tracefs;
use crate::options::Usage;
use crate::perf::Request;
use crate::plan::resolve::counter::Counter;
use crate::plan::resolve::{counter, probe, tracepoint, watchpoint};
use crate::spec::event::{EventSpec, Location, Source, Watchpoint};
use crate::spec::scope::Scope;

/// A row, with the counters that add up to it.
pub(super) struct Resolved {
    pub name: String,
    /// None for a variable, which has to be located in each process.
    pub counters: Vec<Counter>,
    pub filter: Option<CString>,
}

pub(super) struct Resolver<'a> {
    scope: &'a Scope,
    pmus: &'a Pmus,
    shared_filters: Vec<Expression>,
    tracefs: Option<Tracefs>,
    tracepoints: Vec<EventType>,
}

impl<'a> Resolver<'a> {
    pub fn new(scope: &'a Scope, pmus: &'a Pmus, shared_filters: Vec<Expression>) -> Self {
        Self { scope, pmus, shared_filters, tracefs: None, tracepoints: Vec::new() }
    }

    pub fn resolve(&mut self, spec: &EventSpec, filters: &[Expression]) -> Result<Vec<Resolved>> {
        let label = spec.label();
        let row = |name: &str, counters| Resolved { name: name.into(), counters, filter: None };
        let fieldless =
            EventType { name: label.into(), kind: EventKind::Sampled, fields: Vec::new() };
        let requests = match &spec.source {
            Source::Tracepoint { system, name } => {
                return self.tracepoints(spec, system, name, filters);
            }
            _ if !filters.is_empty()
                || self.shared_filters.iter().any(|it| it.applies_to(&fieldless)) =>
            {
                bail!(Usage(format!(
                    "only tracepoints are counted through a filter, and {label} is not one"
                )))
            }
            Source::Counter(name) => {
                let counters = counter::resolve(self.pmus, name, spec)?;
                if counters.iter().all(|it| it.pmu.as_ref().is_some_and(|pmu| pmu.is_uncore())) {
                    return Ok(vec![row(label, counters)]);
                }
                return Ok(counters
                    .into_iter()
                    .map(|it| row(&it.request.event.clone(), vec![it]))
                    .collect());
            }
            Source::Watchpoint(watchpoint) => self.watchpoint(spec, watchpoint)?,
            Source::Uprobe { .. } | Source::Usdt { .. } | Source::Kprobe { .. } => {
                self.probe(spec)?
            }
        };
        Ok(vec![row(label, requests.into_iter().map(Counter::new).collect())])
    }

    pub fn check_shared_filters(&self) -> Result<(), filter::Error> {
        self.shared_filters.iter().try_for_each(|it| it.check_applies(self.tracepoints.iter()))
    }

    fn watchpoint(&self, spec: &EventSpec, watchpoint: &Watchpoint) -> Result<Vec<Request>> {
        if let Some(term) = spec.terms.iter().find(|term| term.key != "type") {
            bail!(Usage(format!(
                "a counted watch takes the terms name and type, not {}",
                term.key
            )));
        } else if watchpoint::names_a_process_variable(watchpoint) && !self.scope.is_per_cpu() {
            return Ok(Vec::new());
        }
        let is_user_address = matches!(watchpoint.location, Location::Address(at) if at >> 63 == 0);
        let needs_scope =
            format!("{} is an address in some process: give a command, -p or -a", spec.label());
        ensure!(!(is_user_address && self.scope.is_default), Usage(needs_scope));
        slots(spec, watchpoint, None)
    }

    fn probe(&self, spec: &EventSpec) -> Result<Vec<Request>> {
        let label = spec.label();
        // The kernel would read the probe's name again at each fork, and fail the fork.
        let cannot = format!(
            "{label} cannot follow new threads and children: add --no-inherit, or use --cgroup or -a"
        );
        ensure!(self.scope.is_per_cpu() || !self.scope.inherit, Usage(cannot));
        let counters = || {
            let probe = probe::resolve(spec, Some(self.scope))?.context("it is no probe")?;
            probe.announce(label);
            anyhow::Ok(probe.counters()?)
        };
        counters().with_context(|| format!("cannot probe {label}"))
    }

    fn tracepoints(
        &mut self,
        spec: &EventSpec,
        system: &str,
        name: &str,
        filters: &[Expression],
    ) -> Result<Vec<Resolved>> {
        let tracefs = self.tracefs.take().map_or_else(Tracefs::find, Ok)?;
        let mut rows = Vec::new();
        for found in tracepoint::resolve(self.tracefs.insert(tracefs), system, name)? {
            let (system, name) = found.event.name.split_once(':').unwrap_or_default();
            let name = spec.label_of_match(system, name);
            let request = Request {
                event: name.clone(),
                ..Request::tracepoint(&found.event.name, found.id.into())
            };
            let counters = vec![Counter::new(request.modifiers(spec.modifiers))];
            let filter = filter::for_counting(&found.event, filters, &self.shared_filters)?;
            rows.push(Resolved { name, counters, filter: filter.map(CString::new).transpose()? });
            self.tracepoints.push(found.event);
        }
        Ok(rows)
    }
}

pub(super) fn slots(
    spec: &EventSpec,
    watchpoint: &Watchpoint,
    pid: Option<u32>,
) -> Result<Vec<Request>> {
    let requests = watchpoint::locate(spec, watchpoint, pid)
        .and_then(|at| watchpoint::requests(spec, watchpoint, &at));
    requests.with_context(|| format!("cannot watch {}", spec.label()))
}
