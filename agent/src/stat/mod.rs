//! Opens events of every kind as counters, for `stat`, `doctor` and the service.

pub mod counters;
pub mod cumulative;
pub mod derived;
mod execs;
mod monitor;
mod orphans;
pub mod print;
pub mod tally;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tripline_stream::filter::Expression;

use self::counters::{Counters, Member, Missed};
pub use self::monitor::CounterMonitor;
pub use self::orphans::Survivors;
use self::tally::Row;
use crate::host::launch::Child;
use crate::host::pmu::{Pmu, Pmus};
use crate::host::threads::Lineage;
use crate::host::{setuid, threads};
use crate::options::EventArgs;
use crate::perf;
use crate::perf::{Request, abi};
use crate::plan::counting::{CountPlanner, PlannedCount};
use crate::plan::resolve::counter::Counter;
use crate::plan::resolve::watchpoint;
use crate::spec::event::{EventSpec, GroupRole, SourceSpec, WatchpointSpec};
use crate::spec::scope::{Scope, Tasks};
use crate::sys::ptrace::Tracee;

#[derive(Default)]
pub struct Counting {
    pub rows: Vec<Row>,
    pub counters: Counters,
    /// By row: why it could not be resolved or opened.
    pub failures: BTreeMap<usize, anyhow::Error>,
    /// Watches that wait for the launched command's libraries to be loaded.
    variables: Vec<(usize, EventSpec, WatchpointSpec)>,
    /// The row of each open watch on a named variable, and the process that has it.
    variable_rows: Vec<(usize, u32)>,
    uses_of_name: HashMap<String, usize>,
}

impl Counting {
    /// Opens all that it can, disabled.
    pub fn open(events: &EventArgs, scope: &Scope, pmus: &Pmus) -> Result<Self> {
        let mut this = Self::default();
        let mut planner =
            CountPlanner::new(scope, pmus, Expression::parse_all(&events.global_filters)?);
        for selection in &events.selections {
            let filters = Expression::parse_all(&selection.filters)?;
            for group in selection.events.chunk_by(|_, next| next.grouping == GroupRole::Member) {
                let resolved = group.iter().map(|spec| (spec, planner.plan(spec, &filters)));
                this.open_group(resolved.collect(), scope, pmus);
            }
        }
        if this.failures.is_empty() {
            planner.check_shared_filters()?;
        }
        Ok(this)
    }

    pub fn has_variables(&self) -> bool {
        !self.variables.is_empty()
    }

    /// Releases the command, and opens what cannot be opened before its exec: the watches on its
    /// variables, and all of a setuid program's counters. It stays there until the result is dropped.
    pub fn release(
        &mut self,
        child: &mut Child,
        scope: &Scope,
        monitor: Option<&mut CounterMonitor>,
    ) -> Result<Option<Tracee>> {
        let mut execs = monitor.and_then(|it| it.execs.as_mut());
        let is_setuid = scope.program.as_deref().is_some_and(setuid::may_drop_events);
        let can_hold = match setuid::check_hold(scope.program.as_deref()) {
            Err(error) if self.has_variables() => return Err(error.into()),
            checked => checked.is_ok(),
        };
        let seized =
            (self.has_variables() || is_setuid && can_hold).then(|| Tracee::seize(child.pid()));
        let mut tracee = match seized {
            Some(Ok(tracee)) => tracee,
            Some(Err(error)) if self.has_variables() => {
                return Err(error).context("cannot stop the command to find its variables");
            }
            _ => return Ok(child.release().map(|()| None)?),
        };
        child.release()?;
        let mut arrived = tracee.run_to_exec();
        execs.iter_mut().for_each(|it| it.tend(self, Some(child.pid())));
        if !self.has_variables() {
            return Ok(None);
        }
        if matches!(arrived, Ok(true)) {
            arrived = tracee.run_to_entry();
        }
        let arrived = arrived.inspect_err(|_| child.signal(Signal::KILL));
        ensure!(
            arrived.context("cannot stop the command at its entry point")?,
            "the command ended before its entry point"
        );
        execs.iter_mut().for_each(|it| it.tend(self, None));
        let scope = Scope { tasks: Tasks::Processes(vec![child.pid()]), ..scope.clone() };
        for (row, spec, watchpoint) in std::mem::take(&mut self.variables) {
            self.open_variable(row, &spec, &watchpoint, &scope);
        }
        Ok(Some(tracee))
    }

    /// The process has called exec, after which its variables' addresses mean nothing.
    fn end_variables_of(&mut self, pid: u32) {
        self.counters.mark(Missed::Exec, |row| self.variable_rows.contains(&(row, pid)));
    }

    fn open_group(
        &mut self,
        group: Vec<(&EventSpec, Result<Vec<PlannedCount>>)>,
        scope: &Scope,
        pmus: &Pmus,
    ) {
        let is_alone = group[0].0.grouping == GroupRole::Alone;
        // A group cannot span kinds of core or uncore boxes, so it becomes one for each.
        let stands_apart =
            |pmu: &&Pmu| pmu.is_uncore() || (pmu.cpus().is_some() && pmus.cores().len() > 1);
        let mut by_pmu: BTreeMap<_, Vec<Member>> = BTreeMap::new();
        for (spec, resolved) in group {
            let resolved = resolved.unwrap_or_else(|error| {
                let row = self.add_row(spec.label().into(), None);
                self.failures.insert(row, error);
                Vec::new()
            });
            for PlannedCount { name, counters, filter } in resolved {
                let row = self.add_row(name, counters.first());
                match (&spec.source, &counters[..], &scope.tasks) {
                    (SourceSpec::Watchpoint(watchpoint), [], Tasks::Command(_)) => {
                        self.variables.push((row, spec.clone(), watchpoint.clone()))
                    }
                    (SourceSpec::Watchpoint(watchpoint), [], _) => {
                        self.open_variable(row, spec, watchpoint, scope)
                    }
                    _ => {}
                }
                for counter in counters {
                    let pmu = counter.pmu.as_ref().filter(stands_apart).map(|pmu| pmu.type_);
                    let (cpus, filter) = (counter.cpus(), filter.clone());
                    let request = spec.rate.into_iter().fold(counter.request, Request::rate);
                    by_pmu.entry(pmu).or_default().push(Member { row, request, cpus, filter });
                }
            }
        }
        for members in by_pmu.into_values() {
            match is_alone {
                true => members.into_iter().for_each(|member| self.add(vec![member], scope)),
                false => self.add(members, scope),
            }
        }
    }

    fn add(&mut self, members: Vec<Member>, scope: &Scope) {
        for (row, error) in self.counters.add(members, scope) {
            self.failures.entry(row).or_insert(error.into());
        }
    }

    fn add_row(&mut self, name: String, counter: Option<&Counter>) -> usize {
        let uses = self.uses_of_name.entry(name.clone()).or_default();
        *uses += 1;
        self.rows.push(Row {
            name: if *uses == 1 { name } else { format!("{name}#{uses}") },
            unit: counter.map(|it| it.unit.clone()).unwrap_or_default(),
            scale: counter.map_or(1.0, |it| it.scale),
            is_snapshot: counter.is_some_and(|it| it.is_snapshot),
            attr: counter.map(|it| it.request.attr),
            refusal: None,
        });
        self.rows.len() - 1
    }

    /// Each process has the variable at its own address.
    fn open_variable(
        &mut self,
        row: usize,
        spec: &EventSpec,
        watchpoint: &WatchpointSpec,
        scope: &Scope,
    ) {
        let ends_at_exec = |attr: &mut abi::perf_event_attr| attr.set_remove_on_exec(1);
        let trial =
            Request::software("remove_on_exec", abi::PERF_COUNT_SW_DUMMY).with(ends_at_exec);
        let can_end_at_exec = perf::open(&trial.with(|attr| attr.set_exclude_kernel(1))).is_ok();
        if !can_end_at_exec {
            log::warn!(
                "before Linux 5.13, {} goes on counting that address in a process that calls exec",
                spec.label()
            );
        }
        let slots = |(id, at)| Ok((id, watchpoint::requests(spec, watchpoint, &at)?));
        let found = watchpoint::locate_in_each(spec, watchpoint, scope.ids());
        let found =
            found.and_then(|found| found.into_iter().map(slots).collect::<Result<Vec<_>, _>>());
        let found = match found.with_context(|| format!("cannot watch {}", spec.label())) {
            Ok(found) => found,
            Err(error) => return drop(self.failures.insert(row, error)),
        };
        for (id, requests) in found {
            if requests.len() > 1 && !self.variable_rows.iter().any(|it| it.0 == row) {
                log::warn!(
                    "{} takes {} watch slots, and an access counts once for each that it touches",
                    spec.label(),
                    requests.len()
                );
            }
            self.variable_rows.push((row, id));
            let member = |request: Request| {
                let request = if can_end_at_exec { request.with(ends_at_exec) } else { request };
                Member { row, request, cpus: None, filter: None }
            };
            let only = if matches!(scope.tasks, Tasks::Threads(_)) {
                Tasks::Threads
            } else {
                Tasks::Processes
            };
            let members = requests.into_iter().map(member).collect();
            let lineage = Lineage::of(id, scope).only_forks();
            let scope = Scope { tasks: only(vec![id]), ..scope.clone() };
            for (row, error) in self.counters.add_in(members, &scope, &[lineage]) {
                // A worker may have exited since its variable was found.
                if threads::is_alive(threads::live(id)) || self.counters.is_empty() {
                    self.failures.entry(row).or_insert(error.into());
                }
            }
        }
    }
}
