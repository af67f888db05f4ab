//! Finds the hits that a perf event counted and for which the kernel ran no program, and tells the
//! scope's from other tasks' where it can.

use std::mem::offset_of;

use tripline_common::shared::EventCounters;
use tripline_stream::loss::Cause;

use super::Sampler;
use crate::capture::shared::SharedMaps;
use crate::host::cgroup::unit;
use crate::host::{cgroup, cpus};
use crate::perf;
use crate::perf::{Event, Request, Target};
use crate::spec::scope::{Scope, Tasks};

/// Whose hits a perf event counts.
pub enum Reach {
    Scope,
    /// It counts other tasks' too, so its shortfall is only an upper bound.
    Wider,
    /// It counts other tasks' too, but a second event counts the scope's alone.
    Checked(Box<CgroupCount>),
}

/// How far a program's runs are behind a count. A hit is counted just before its program runs, so
/// until the events are closed only what is seen twice is real.
#[derive(Default)]
struct Shortfall {
    suspected: u64,
    certain: u64,
}

impl Shortfall {
    fn update(&mut self, behind: u64, is_closed: bool) -> u64 {
        let before = std::mem::replace(&mut self.suspected, behind);
        self.certain = self.certain.max(if is_closed { behind } else { behind.min(before) });
        self.certain
    }
}

pub struct Withheld {
    pub reach: Reach,
    shortfall: Shortfall,
    /// Hits that may have been in scope. `None` once a count could not be read.
    pub skipped: Option<u64>,
}

impl Withheld {
    pub fn new(reach: Reach) -> Self {
        Self { reach, shortfall: Shortfall::default(), skipped: Some(0) }
    }

    /// The count and cause of the gap to mark, if there is news.
    pub fn poll(
        &mut self,
        sampler: &Sampler,
        shared: &SharedMaps,
        is_closed: bool,
    ) -> Option<(Option<u64>, Cause)> {
        let Some(count) = sampler.count() else {
            self.skipped = None;
            return Some((None, Cause::Withheld));
        };
        let total = |offset| shared.total(sampler.number, offset);
        let (runs, before) = (total(offset_of!(EventCounters, runs)), self.shortfall.certain);
        let more = self.shortfall.update(count.saturating_sub(runs), is_closed) - before;
        let in_scope = match &mut self.reach {
            Reach::Scope => Some(more),
            Reach::Wider => None,
            Reach::Checked(check) => {
                check.share_of(more, || total(offset_of!(EventCounters, runs_in_scope)), is_closed)
            }
        };
        let (count, cause) =
            in_scope.map_or((more, Cause::Skipped), |count| (count, Cause::Withheld));
        if in_scope.is_none() {
            self.skipped = self.skipped.map(|skipped| skipped + count);
        }
        (count > 0).then_some((Some(count), cause))
    }
}

/// Counts an event in the scope's cgroup, whichever that is now.
pub struct CgroupCount {
    request: Request,
    scope: Scope,
    /// The cgroup's id when the events were opened, and the runs in scope by then.
    cgroup: Option<u64>,
    first_run: u64,
    events: Option<Vec<Event>>,
    /// What is missing in the cgroup and on whole CPUs since then. The lesser has been charged.
    shortfall: Shortfall,
    anyones: u64,
}

impl CgroupCount {
    /// Call it before the sampled event is enabled, so that it misses none of that one's hits.
    pub fn open(request: &Request, scope: &Scope) -> Self {
        let request = request.clone().with(|attr| {
            attr.sample_period = 0;
            attr.set_disabled(0);
        });
        let (scope, shortfall) = (scope.clone(), Shortfall::default());
        let mut this = Self {
            request,
            scope,
            cgroup: None,
            first_run: 0,
            events: None,
            shortfall,
            anyones: 0,
        };
        this.reopen(|| 0);
        this
    }

    fn directory(&self) -> Option<std::path::PathBuf> {
        match &self.scope.tasks {
            Tasks::Cgroup(path) => Some(path.clone()),
            _ => unit::cgroup(self.scope.unit.as_ref()?),
        }
    }

    fn reopen(&mut self, runs: impl Fn() -> u64) {
        let directory = self.directory();
        self.cgroup = directory.as_deref().and_then(cgroup::id);
        self.events = directory.zip(cpus::online().ok()).and_then(|(directory, mut cpus)| {
            cpus.retain(|cpu| self.scope.cpus.as_ref().is_none_or(|chosen| chosen.contains(cpu)));
            let places = cpus.into_iter().map(|cpu| (Target::Cgroup(directory.clone()), Some(cpu)));
            perf::open_each(&self.request, places).collect::<Result<_, _>>().ok()
        });
        (self.first_run, self.shortfall, self.anyones) = (runs(), Shortfall::default(), 0);
    }

    /// Has the next look start again, as it must when a CPU has come online.
    pub fn invalidate(&mut self) {
        self.cgroup = Some(0);
    }

    /// How many hits in scope are newly known to be among those withheld from anyone, of which
    /// there are `more`. `None` if it cannot tell.
    fn share_of(&mut self, more: u64, runs: impl Fn() -> u64, is_closed: bool) -> Option<u64> {
        if self.directory().as_deref().and_then(cgroup::id) != self.cgroup {
            self.reopen(runs);
            return None;
        }
        if self.cgroup.is_none() {
            let before = std::mem::replace(&mut self.first_run, runs());
            // Otherwise it came and went between two looks.
            return (before == self.first_run).then_some(0);
        }
        let counts =
            self.events.as_ref()?.iter().map(|event| event.read().ok().map(|[count]| count));
        let behind = counts.sum::<Option<u64>>()?.saturating_sub(runs() - self.first_run);
        let charged = self.anyones.min(self.shortfall.certain);
        self.anyones += more;
        Some(self.anyones.min(self.shortfall.update(behind, is_closed)) - charged)
    }
}
