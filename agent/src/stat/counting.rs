//! Opens the rows of a count, whatever the kind of each event.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use tripline_stream::filter::Expression;

use super::counters::{GroupMember, OpenCounters};
use super::execs::ExecMonitor;
use super::results::CountRow;
use crate::host::kernel::pmu::{Pmu, Pmus};
use crate::host::process::launch::Child;
use crate::host::process::threads::Lineage;
use crate::host::process::{setuid, threads};
use crate::options::EventArgs;
use crate::perf;
use crate::perf::{Request, abi};
use crate::plan::counting::{CountPlanner, PlannedCount};
use crate::plan::resolve::counter::Counter;
use crate::plan::resolve::watchpoint;
use crate::spec::event::{EventSpec, GroupRole, SourceSpec, WatchpointSpec};
use crate::spec::scope::{Scope, Tasks};
use crate::workload::entry::StoppedCommand;

#[derive(Default)]
pub struct Counting {
    pub rows: Vec<CountRow>,
    pub counters: OpenCounters,
    /// Why each failed row could not be resolved or opened.
    pub failures: BTreeMap<usize, anyhow::Error>,
    /// The watchpoints that wait for the launched command's libraries to be loaded.
    variables: Vec<(usize, EventSpec, WatchpointSpec)>,
    /// The row of each open watchpoint on a named variable, and the process that has it.
    pub(super) variable_rows: Vec<(usize, u32)>,
    uses_of_name: HashMap<String, usize>,
}

impl Counting {
    /// Opens all the events that it can, disabled.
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

    /// Releases the command, and opens what cannot be opened before its exec: all of a setuid
    /// program's counters, and the watchpoints on its variables. If there are any of those, the
    /// command is left stopped at its entry point.
    pub fn release(
        &mut self,
        child: &mut Child,
        scope: &Scope,
        mut execs: Option<&mut ExecMonitor>,
    ) -> Result<Option<StoppedCommand>> {
        let must_stop =
            self.has_variables() || scope.program.as_deref().is_some_and(setuid::may_drop_events);
        let stopped = must_stop.then(|| StoppedCommand::launch(child, self.has_variables()));
        let Some(mut command) = stopped.transpose()?.flatten() else {
            return Ok(child.release().map(|()| None)?);
        };
        command.run_to_exec()?;
        if let Some(execs) = &mut execs {
            execs.poll(&mut self.counters, &self.variable_rows, Some(child.pid()));
        }
        if !self.has_variables() {
            command.resume();
            return Ok(None);
        }
        command.run_to_entry()?;
        if let Some(execs) = execs {
            execs.poll(&mut self.counters, &self.variable_rows, None);
        }
        let scope = Scope { tasks: Tasks::Processes(vec![child.pid()]), ..scope.clone() };
        for (row, spec, watchpoint) in std::mem::take(&mut self.variables) {
            self.open_variable(row, &spec, &watchpoint, &scope);
        }
        Ok(Some(command))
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
        let mut by_pmu: BTreeMap<_, Vec<GroupMember>> = BTreeMap::new();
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
                    by_pmu.entry(pmu).or_default().push(GroupMember { row, request, cpus, filter });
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

    fn add(&mut self, members: Vec<GroupMember>, scope: &Scope) {
        let lineages = Vec::from_iter(scope.ids().iter().map(|&pid| Lineage::of(pid, scope)));
        for (row, error) in self.counters.add(members, scope, &lineages) {
            self.failures.entry(row).or_insert(error.into());
        }
    }

    fn add_row(&mut self, name: String, counter: Option<&Counter>) -> usize {
        let uses = self.uses_of_name.entry(name.clone()).or_default();
        *uses += 1;
        self.rows.push(CountRow {
            name: if *uses == 1 { name } else { format!("{name}#{uses}") },
            unit: counter.map(|it| it.unit.clone()).unwrap_or_default(),
            scale: counter.map_or(1.0, |it| it.scale),
            is_snapshot: counter.is_some_and(|it| it.is_snapshot),
            attr: counter.map(|it| it.request.attr),
            refusal: None,
        });
        self.rows.len() - 1
    }

    /// Opens a watchpoint in each process, at the address at which that one has the variable.
    fn open_variable(
        &mut self,
        row: usize,
        spec: &EventSpec,
        watchpoint: &WatchpointSpec,
        scope: &Scope,
    ) {
        let ends_at_exec = |attr: &mut abi::perf_event_attr| attr.set_remove_on_exec(1);
        let can_end_at_exec =
            perf::open(&Request::dummy("remove_on_exec").with(ends_at_exec)).is_ok();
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
            if requests.len() > 1 && !self.variable_rows.iter().any(|&(known, _)| known == row) {
                log::warn!(
                    "{} takes {} watch slots, and an access counts once for each that it touches",
                    spec.label(),
                    requests.len()
                );
            }
            self.variable_rows.push((row, id));
            let member = |request: Request| {
                let request = if can_end_at_exec { request.with(ends_at_exec) } else { request };
                GroupMember { row, request, cpus: None, filter: None }
            };
            let tasks = if matches!(scope.tasks, Tasks::Threads(_)) {
                Tasks::Threads
            } else {
                Tasks::Processes
            };
            let members = requests.into_iter().map(member).collect();
            let lineage = Lineage::of(id, scope).only_forks();
            let scope = Scope { tasks: tasks(vec![id]), ..scope.clone() };
            for (row, error) in self.counters.add(members, &scope, &[lineage]) {
                // A worker may have exited since its variable was found.
                if threads::is_alive(threads::live(id)) || self.counters.is_empty() {
                    self.failures.entry(row).or_insert(error.into());
                }
            }
        }
    }
}
