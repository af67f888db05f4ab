//! Resolves events of every kind and opens them as counters, for `stat` and `doctor`.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use super::exit::Usage;
use super::options::EventArgs;
use crate::count::tally::Row;
use crate::count::{Counters, Member};
use crate::host::pmu::Pmus;
use crate::host::tracefs::Tracefs;
use crate::launch::Child;
use crate::model::scope::{Scope, Tasks};
use crate::model::spec::{EventSpec, Grouping, Location, Source, Watch};
use crate::open::{self, Request, abi};
use crate::resolve::counter::{self, Counter};
use crate::resolve::{probe, tracepoint, watch};
use crate::sys::ptrace::Tracee;

pub struct Counting {
    pub rows: Vec<Row>,
    pub counters: Counters,
    /// By row: why it could not be resolved or opened.
    pub failures: BTreeMap<usize, anyhow::Error>,
    /// Watches that wait for the launched command's libraries to be loaded.
    variables: Vec<(usize, EventSpec, Watch)>,
    /// Their requests name their files by descriptor.
    probes: Vec<probe::Probe>,
    tracefs: Option<Tracefs>,
    uses_of_name: HashMap<String, usize>,
    scope: Scope,
}

/// What one event became: its rows, each with the counters that add up to it.
type Resolved = Vec<(String, Vec<Counter>)>;

impl Counting {
    /// Opens all that it can, disabled.
    pub fn open(events: &EventArgs, scope: &Scope) -> Result<Self> {
        ensure!(
            events.global_filters.is_empty(),
            Usage("to count, put --filter after the -e that it filters".into())
        );
        let mut this = Self {
            rows: Vec::new(),
            counters: Counters::default(),
            failures: BTreeMap::new(),
            variables: Vec::new(),
            probes: Vec::new(),
            tracefs: None,
            uses_of_name: HashMap::new(),
            scope: scope.clone(),
        };
        for selection in &events.selections {
            let filters: Vec<_> = selection.filters.iter().map(|it| format!("({it})")).collect();
            let filter =
                (!filters.is_empty()).then(|| CString::new(filters.join("&&"))).transpose()?;
            for group in selection.events.chunk_by(|_, next| next.grouping == Grouping::Member) {
                this.open_group(group, &filter);
            }
        }
        Ok(this)
    }

    pub fn has_variables(&self) -> bool {
        !self.variables.is_empty()
    }

    /// Releases the command and opens the watches on its variables. It stays at its entry point
    /// until the result is dropped.
    pub fn release(&mut self, child: &mut Child) -> Result<Option<Tracee>> {
        if !self.has_variables() {
            return Ok(child.release().map(|()| None)?);
        }
        let mut tracee =
            Tracee::seize(child.pid()).context("cannot stop the command to find its variables")?;
        child.release()?;
        let arrived = tracee.run_to_entry().inspect_err(|_| child.signal(Signal::KILL));
        ensure!(
            arrived.context("cannot stop the command at its entry point")?,
            "the command ended before its entry point"
        );
        let scope = Scope { tasks: Tasks::Processes(vec![child.pid()]), ..self.scope.clone() };
        for (row, spec, watch) in std::mem::take(&mut self.variables) {
            self.open_variable(row, &spec, &watch, &scope);
        }
        Ok(Some(tracee))
    }

    fn open_group(&mut self, specs: &[EventSpec], filter: &Option<CString>) {
        // A group cannot span PMUs, so on a hybrid CPU it becomes one for each.
        let mut groups: BTreeMap<_, Vec<Member>> = BTreeMap::new();
        for spec in specs {
            let resolved = self.resolve(spec, filter.is_some()).unwrap_or_else(|error| {
                let row = self.add_row(spec.label().into(), None);
                self.failures.insert(row, error);
                Vec::new()
            });
            let is_on_several_pmus =
                resolved.iter().flat_map(|it| &it.1).filter(|it| it.pmu.is_some()).count() > 1;
            for (name, counters) in resolved {
                let row = self.add_row(name, counters.first());
                for counter in counters {
                    let pmu = counter
                        .pmu
                        .as_ref()
                        .filter(|pmu| is_on_several_pmus || pmu.cpus().is_some());
                    let group = groups.entry(pmu.map(|pmu| pmu.type_)).or_default();
                    let (cpus, request) = (counter.cpus(), counter.request);
                    let request = spec.rate.into_iter().fold(request, Request::rate);
                    group.push(Member { row, request, cpus, filter: filter.clone() });
                }
            }
        }
        let scope = self.scope.clone();
        for members in groups.into_values() {
            match specs[0].grouping {
                Grouping::Alone => members.into_iter().for_each(|it| self.add(vec![it], &scope)),
                _ => self.add(members, &scope),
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

    fn resolve(&mut self, spec: &EventSpec, is_filtered: bool) -> Result<Resolved> {
        let label = spec.label();
        let one_row = |requests: Vec<Request>| {
            vec![(label.to_owned(), requests.into_iter().map(Counter::new).collect())]
        };
        match &spec.source {
            Source::Tracepoint { system, name } => self.tracepoints(spec, system, name),
            _ if is_filtered => bail!(Usage(format!(
                "only tracepoints are counted through a filter, and {label} is not one"
            ))),
            Source::Counter(name) => {
                let counters = counter::resolve(&Pmus::host(), name, spec)?;
                if counters.iter().all(|it| it.pmu.as_ref().is_some_and(|pmu| pmu.is_uncore())) {
                    return Ok(vec![(label.to_owned(), counters)]);
                }
                Ok(counters.into_iter().map(|it| (it.request.event.clone(), vec![it])).collect())
            }
            Source::Watch(watch) => {
                if let Some(term) = spec.terms.iter().find(|term| term.key != "type") {
                    bail!(Usage(format!(
                        "a counted watch takes the terms name and type, not {}",
                        term.key
                    )));
                } else if watch::names_a_process_variable(watch) && !self.scope.is_per_cpu() {
                    let row = self.add_row(label.into(), None);
                    match self.scope.tasks {
                        Tasks::Command(_) => {
                            self.variables.push((row, spec.clone(), watch.clone()))
                        }
                        _ => self.open_variable(row, spec, watch, &self.scope.clone()),
                    }
                    return Ok(Vec::new());
                }
                let is_user_address =
                    matches!(watch.location, Location::Address(at) if at >> 63 == 0);
                let needs_scope =
                    format!("{label} is an address in some process: give a command, -p or -a");
                ensure!(!(is_user_address && self.scope.is_default), Usage(needs_scope));
                Ok(one_row(slots(spec, watch, None)?))
            }
            Source::Uprobe { .. } | Source::Usdt { .. } | Source::Kprobe { .. } => {
                // The kernel would read the probe's name again at each fork, and fail the fork.
                let cannot = format!(
                    "{label} cannot follow new threads and children: add --no-inherit, or use --cgroup or -a"
                );
                ensure!(self.scope.is_per_cpu() || !self.scope.inherit, Usage(cannot));
                let pid = self.scope.ids().first().copied();
                let probe =
                    probe::resolve(spec, pid).with_context(|| format!("cannot probe {label}"))?;
                let requests =
                    probe.iter().flat_map(|it| &it.sites).map(|it| it.request.clone()).collect();
                self.probes.extend(probe);
                Ok(one_row(requests))
            }
        }
    }

    fn tracepoints(&mut self, spec: &EventSpec, system: &str, name: &str) -> Result<Resolved> {
        let tracefs = self.tracefs.take().map_or_else(Tracefs::find, Ok)?;
        let row = |found: tracepoint::Resolved| {
            let (system, name) = found.event.name.split_once(':').unwrap_or_default();
            let event = spec.label_of_match(system, name);
            let request = Request::tracepoint(&found.event.name, found.id.into());
            (
                event.clone(),
                vec![Counter::new(Request { event, ..request }.modifiers(spec.modifiers))],
            )
        };
        Ok(tracepoint::resolve(self.tracefs.insert(tracefs), system, name)?
            .into_iter()
            .map(row)
            .collect())
    }

    /// Each process has the variable at its own address.
    fn open_variable(&mut self, row: usize, spec: &EventSpec, watch: &Watch, scope: &Scope) {
        let ends_at_exec = |attr: &mut abi::perf_event_attr| attr.set_remove_on_exec(1);
        let trial =
            Request::software("remove_on_exec", abi::PERF_COUNT_SW_DUMMY).with(ends_at_exec);
        let can_end_at_exec = open::open(&trial.with(|attr| attr.set_exclude_kernel(1))).is_ok();
        if !can_end_at_exec {
            log::warn!(
                "before Linux 5.13, {} goes on counting that address in a process that calls exec",
                spec.label()
            );
        }
        for &id in scope.ids() {
            let requests = match slots(spec, watch, Some(id)) {
                Ok(requests) => requests,
                Err(error) => return drop(self.failures.insert(row, error)),
            };
            let member = |request: Request| {
                let request = if can_end_at_exec { request.with(ends_at_exec) } else { request };
                Member { row, request, cpus: None, filter: None }
            };
            let only = if matches!(scope.tasks, Tasks::Threads(_)) {
                Tasks::Threads
            } else {
                Tasks::Processes
            };
            self.add(
                requests.into_iter().map(member).collect(),
                &Scope { tasks: only(vec![id]), ..scope.clone() },
            );
        }
    }
}

fn slots(spec: &EventSpec, watch: &Watch, pid: Option<u32>) -> Result<Vec<Request>> {
    let requests = watch::locate(spec, watch, pid).and_then(|at| watch::requests(spec, watch, &at));
    requests.with_context(|| format!("cannot watch {}", spec.label()))
}
