//! The open counters of a run: enabling and reading them, and reopening those that the kernel ends.

mod group;
mod reading;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;

use strum::EnumCount;

use self::group::{CounterGroup, GroupEvents};
pub use self::group::{Error, GroupMember};
pub use self::reading::{Missed, Reading, Readings};
use crate::host::process::threads::Lineage;
use crate::host::{cgroup, cpus};
use crate::perf::placement::{Opener, Placed, online_cpus};
use crate::perf::{Event, Target};
use crate::spec::scope::{Scope, Tasks};

struct OpenGroup {
    group: CounterGroup,
    placed: Placed<GroupEvents>,
    /// The process that it was opened on after the start, to replace counters that an exec removed.
    added_for: Option<u32>,
}

impl OpenGroup {
    fn leaders(&self) -> impl Iterator<Item = &Event> {
        self.placed.iter().flat_map(|(_, events)| events.leaders())
    }

    fn add_to(&self, readings: &mut Readings) -> io::Result<()> {
        for (key, &reading) in &self.group.retired {
            *readings.entry(*key).or_default() += reading;
        }
        self.placed.iter().try_for_each(|(place, events)| self.group.read(place, events, readings))
    }
}

#[derive(Default)]
pub struct OpenCounters {
    groups: Vec<OpenGroup>,
    /// What the groups that have been closed had counted.
    retired: Readings,
    /// What had been counted before the start, by the groups that were enabled as they opened.
    before_start: Option<Readings>,
    /// The id of the cgroup that they count in.
    cgroup: Option<u64>,
    /// How often each row has missed something, for each cause.
    missed: BTreeMap<usize, [u64; Missed::COUNT]>,
}

impl OpenCounters {
    pub fn is_empty(&self) -> bool {
        self.groups.iter().all(|open| open.placed.is_empty())
    }

    /// Opens as much of a group as it can, and returns the rows that it could not. In a scope of
    /// processes, it opens the group in `lineages` alone.
    pub fn add(
        &mut self,
        mut members: Vec<GroupMember>,
        scope: &Scope,
        lineages: &[Lineage],
    ) -> Vec<(usize, Error)> {
        let mut failures = Vec::new();
        if let Tasks::Cgroup(path) = &scope.tasks {
            self.cgroup = self.cgroup.or_else(|| cgroup::id(path));
        }
        while !members.is_empty() {
            match CounterGroup::open(&members, scope, lineages) {
                Ok((group, placed)) => {
                    self.groups.push(OpenGroup { group, placed, added_for: None });
                    break;
                }
                Err(error) => {
                    let row = members[error.position()].row;
                    members.retain(|member| member.row != row);
                    failures.push((row, error));
                }
            }
        }
        failures
    }

    /// Enables all but those that wait for a launched command's `execve`.
    pub fn enable(&mut self) -> io::Result<()> {
        if self.before_start.is_none() {
            let mut counted = Readings::new();
            let is_running =
                |open: &&OpenGroup| matches!(open.group.scope.tasks, Tasks::Processes(_));
            self.groups.iter().filter(is_running).try_for_each(|open| open.add_to(&mut counted))?;
            self.before_start = Some(counted);
        }
        let starts_now = |open: &&OpenGroup| !matches!(open.group.scope.tasks, Tasks::Command(_));
        self.groups
            .iter()
            .filter(starts_now)
            .flat_map(OpenGroup::leaders)
            .try_for_each(Event::enable)
    }

    pub fn disable(&self) -> io::Result<()> {
        self.groups.iter().flat_map(OpenGroup::leaders).try_for_each(Event::disable)
    }

    pub fn read(&self) -> io::Result<Readings> {
        let mut readings = self.retired.clone();
        self.groups.iter().try_for_each(|open| open.add_to(&mut readings))?;
        for (key @ (row, _), reading) in &mut readings {
            if let Some(early) = self.before_start.as_ref().and_then(|counted| counted.get(key)) {
                reading.value = reading.value.wrapping_sub(early.value);
                reading.enabled = reading.enabled.saturating_sub(early.enabled);
                reading.running = reading.running.saturating_sub(early.running);
            }
            reading.missed = self.missed.get(row).copied().unwrap_or_default();
        }
        Ok(readings)
    }

    /// Takes out the groups whose events are all of this `PERF_TYPE`.
    pub fn take_of_type(&mut self, type_: u32) -> Vec<OwnedFd> {
        let is_of_type = |open: &mut OpenGroup| {
            open.group.requests().iter().all(|request| request.attr.type_ == type_)
        };
        let placed = self.groups.extract_if(.., is_of_type).flat_map(|open| open.placed);
        placed.flat_map(|(_, open)| open.events).map(OwnedFd::from).collect()
    }

    /// Notes that these rows have just missed something. It warns once for each cause.
    pub fn mark(&mut self, cause: Missed, is_affected: impl Fn(usize) -> bool) {
        let is_first = self.missed.values().all(|counts| counts[cause as usize] == 0);
        let rows = self.groups.iter().flat_map(|open| &open.group.members).map(|member| member.row);
        let rows = BTreeSet::from_iter(rows.filter(|&row| is_affected(row)));
        if is_first && !rows.is_empty() && !matches!(cause, Missed::Cpu) {
            log::warn!("some counts are incomplete: {}", cause.reason());
        }
        rows.into_iter().for_each(|row| self.missed.entry(row).or_default()[cause as usize] += 1);
    }

    /// Counts these rows in one more process, and tells whether it could.
    pub fn extend_to(&mut self, pid: u32, is_wanted: impl Fn(usize) -> bool) -> bool {
        let copy = |original: &OpenGroup| {
            let scope =
                Scope { tasks: Tasks::Processes(vec![pid]), ..original.group.scope.clone() };
            let opened =
                CounterGroup::open(&original.group.members, &scope, &[Lineage::alone(pid)]);
            opened.map(|(group, placed)| OpenGroup { group, placed, added_for: Some(pid) })
        };
        let originals = (self.groups.iter())
            .filter(|open| open.added_for.is_none() && is_wanted(open.group.members[0].row));
        let Ok(mut added) = originals.map(copy).collect::<Result<Vec<_>, _>>() else {
            return false;
        };
        let enabled = added.iter().flat_map(OpenGroup::leaders).try_for_each(Event::enable);
        self.groups.append(&mut added);
        enabled.inspect(|()| log::debug!("counting again in process {pid}")).is_ok()
    }

    /// Closes what [`Self::extend_to`] opened, once that process and its descendants have gone.
    pub fn retire_from(&mut self, pid: u32) {
        let retired = &mut self.retired;
        self.groups.retain(|open| open.added_for != Some(pid) || open.add_to(retired).is_err());
    }

    /// Resumes counting on the CPUs that have come online since the last call, and in a cgroup that
    /// has been made again. Tells whether it has moved to such a cgroup.
    pub fn revive(&mut self) -> Result<bool, Error> {
        let (target, path) = match self.groups.first().map(|open| &open.group.scope.tasks) {
            Some(Tasks::All) => (Target::Everything, None),
            Some(Tasks::Cgroup(path)) => (Target::Cgroup(path.clone()), Some(path.clone())),
            // A task's events outlive a CPU.
            _ => return Ok(false),
        };
        let cgroup = path.as_deref().and_then(cgroup::id);
        let has_moved = cgroup.is_some() && cgroup != self.cgroup;
        self.cgroup = cgroup.or(self.cgroup);
        let (online, mut revivals) = (online_cpus()?, Vec::new());
        for OpenGroup { group, placed, .. } in &mut self.groups {
            let wanted =
                Vec::from_iter(online.iter().copied().filter(|period| group.wants_cpu(period.cpu)));
            revivals.push(group.revive(placed, &target, wanted.into_iter(), has_moved)?);
        }
        let is_partial = revivals.iter().any(|revival| !revival.refused.is_empty());
        let has_run = || path.as_deref().is_some_and(cgroup::may_have_run);
        if cgroup.is_some() && (has_moved || is_partial) && has_run() {
            self.mark(Missed::Cgroup, |_| true);
        }
        let reopened =
            BTreeSet::from_iter(revivals.iter().flat_map(|revival| &revival.reopened).copied());
        if has_moved {
            log::debug!("counting again in the new cgroup");
        } else if !reopened.is_empty() {
            let list = cpus::format_list(&Vec::from_iter(reopened));
            log::warn!("CPU {list} came online, and was not counted until now");
            self.mark(Missed::Cpu, |_| true);
        }
        Ok(has_moved)
    }
}
