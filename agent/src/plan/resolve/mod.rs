//! Looks a typed event up on the host, for tracing and counting alike. Each kind of source has one
//! module: [`tracepoint`], [`watchpoint`], [`probe`] and [`counter`].

mod abi;
pub mod counter;
pub mod probe;
pub mod route;
mod symbol;
pub mod tracepoint;
pub mod variable;
pub mod watchpoint;

use anyhow::{Context, Result};
use tripline_stream::model::synthetic::Synthetic;

use self::counter::Counter;
use self::tracepoint::ResolvedTracepoint;
use crate::host::kernel::pmu::Pmus;
use crate::host::kernel::tracefs::Tracefs;
use crate::spec::event::{EventSpec, SourceSpec, WatchpointSpec};
use crate::spec::scope::Scope;

/// What a typed event turned out to be.
pub enum Resolved<'a> {
    Tracepoints {
        /// Each tracepoint that matched, with its name in the output.
        matches: Vec<(String, ResolvedTracepoint)>,
        /// The system as typed.
        system: &'a str,
        is_glob: bool,
    },
    /// An event that Tripline's programs derive from tracepoints.
    Synthetic(Synthetic),
    /// A watchpoint is located later, since its variable may be in a command that has yet to start.
    Watchpoint(&'a WatchpointSpec),
    Probe(Box<probe::ResolvedProbe>),
    /// One counter for each PMU that serves the event.
    Counters(Vec<Counter>),
}

pub struct Resolver<'a> {
    scope: &'a Scope,
    pmus: &'a Pmus,
    /// Tracefs is looked for when the first tracepoint needs it.
    tracefs: Option<Tracefs>,
}

impl<'a> Resolver<'a> {
    pub fn new(scope: &'a Scope, pmus: &'a Pmus) -> Self {
        Self { scope, pmus, tracefs: None }
    }

    pub fn resolve<'s>(&mut self, spec: &'s EventSpec) -> Result<Resolved<'s>> {
        Ok(match &spec.source {
            SourceSpec::Tracepoint { system, name }
                if let Some(which) = Synthetic::named(&format!("{system}:{name}")) =>
            {
                Resolved::Synthetic(which)
            }
            SourceSpec::Tracepoint { system, name } => {
                let tracefs = self.tracefs.take().map_or_else(Tracefs::find, Ok)?;
                let found = tracepoint::resolve(self.tracefs.insert(tracefs), system, name)?;
                let labelled = |matched: ResolvedTracepoint| {
                    let (system, name) = matched.event.name.split_once(':').unwrap_or_default();
                    (spec.label_of_match(system, name), matched)
                };
                let is_glob = tracepoint::is_glob(system) || tracepoint::is_glob(name);
                let matches = found.into_iter().map(labelled).collect();
                Resolved::Tracepoints { matches, system, is_glob }
            }
            SourceSpec::Watchpoint(watched) => Resolved::Watchpoint(watched),
            SourceSpec::Uprobe { .. } | SourceSpec::Usdt { .. } | SourceSpec::Kprobe { .. } => {
                let resolve = || probe::resolve(spec, Some(self.scope))?.context("it is no probe");
                let probe = resolve().with_context(|| format!("cannot probe {}", spec.label()))?;
                Resolved::Probe(probe.into())
            }
            SourceSpec::Counter(name) => {
                Resolved::Counters(counter::resolve(self.pmus, name, spec)?)
            }
        })
    }
}
