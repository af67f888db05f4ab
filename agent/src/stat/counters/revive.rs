//! Opens counters again where the kernel has ended them, and keeps track of what they missed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::{Counters, Opened, open_everywhere, open_in, places};
use crate::host::hotplug::Life;
use crate::host::threads::Lineage;
use crate::host::{cgroup_path, cpus};
use crate::perf::Event;
use crate::spec::scope::{Scope, Tasks};

/// Why a count may be short.
#[derive(Clone, Copy, Debug, strum::EnumCount, strum::EnumIter)]
pub enum Missed {
    Setuid,
    Exec,
    Cgroup,
    Cpu,
}

impl Missed {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Setuid => "the kernel stopped counting a process that ran a setuid program",
            Self::Exec => "the watch ended in a process that ran a new program",
            Self::Cgroup => "the cgroup was made again and ran before it could be counted",
            Self::Cpu => "a CPU came online and ran before it could be counted",
        }
    }
}

impl Counters {
    /// Notes that these rows have just missed something. It warns once for each cause.
    pub fn mark(&mut self, cause: Missed, is_affected: impl Fn(usize) -> bool) {
        let is_news = self.missed.values().all(|it| it[cause as usize] == 0);
        let rows = self.origins.iter().flat_map(|(members, _)| members).map(|it| it.row);
        let rows = BTreeSet::from_iter(rows.filter(|&row| is_affected(row)));
        if is_news && !rows.is_empty() && !matches!(cause, Missed::Cpu) {
            log::warn!("some counts are incomplete: {}", cause.reason());
        }
        rows.into_iter().for_each(|row| self.missed.entry(row).or_default()[cause as usize] += 1);
    }

    /// Counts these rows in one more process, and tells whether it could.
    pub fn extend_to(&mut self, pid: u32, is_wanted: impl Fn(usize) -> bool) -> bool {
        let mut groups = Vec::new();
        for (origin, (members, scope)) in self.origins.iter().enumerate() {
            if is_wanted(members[0].row) {
                let scope = Scope { tasks: Tasks::Processes(vec![pid]), ..scope.clone() };
                let Ok(opened) = open_everywhere(members, &scope, &[Lineage::alone(pid)]) else {
                    return false;
                };
                let adopt = |it| Opened { origin, added_for: Some(pid), ..it };
                groups.extend(opened.into_iter().map(adopt));
            }
        }
        let is_enabled = groups.iter().flat_map(Opened::switches).try_for_each(Event::enable);
        self.groups.append(&mut groups);
        is_enabled.inspect(|()| log::debug!("counting again in process {pid}")).is_ok()
    }

    /// Closes what [`Self::extend_to`] opened, once that process and its descendants have gone.
    pub fn retire_from(&mut self, pid: u32) {
        let retired = &mut self.retired;
        self.groups.retain(|it| it.added_for != Some(pid) || it.add_to(retired).is_err());
    }

    /// While counting: resumes on the CPUs that have come online since, and in a cgroup that has
    /// been made again. Tells whether it has moved to such a cgroup.
    pub fn revive(&mut self) -> io::Result<bool> {
        // A task's events outlive a CPU.
        let Some((_, scope)) = self.origins.first().filter(|it| it.1.is_per_cpu()) else {
            return Ok(false);
        };
        let path = if let Tasks::Cgroup(path) = &scope.tasks { Some(path.clone()) } else { None };
        let cgroup = path.as_deref().and_then(cgroup_path::id);
        let has_moved = cgroup.is_some() && cgroup != self.cgroup;
        self.cgroup = cgroup.or(self.cgroup);
        let lives: BTreeMap<_, _> =
            cpus::online()?.into_iter().map(|it| (it, Life::of(it))).collect();
        let mut alive = BTreeSet::new();
        let is_dead = |group: &mut Opened| {
            let Some(life) = group.life else { return false };
            let is_dead = has_moved || lives.get(&life.cpu).is_some_and(|&now| now != life);
            alive.extend((!is_dead).then_some((group.origin, life.cpu)));
            is_dead
        };
        let dead = Vec::from_iter(self.groups.extract_if(.., is_dead));
        dead.iter().try_for_each(|it| it.add_to(&mut self.retired))?;
        // Closing the last event of a kind is slow, but a watch needs its slot back.
        let (_closed_last, _): (Vec<_>, Vec<_>) = dead.into_iter().partition(|it| {
            self.origins[it.origin].0.iter().all(|it| it.request.attr.bp_type == 0)
        });
        let (mut revived, mut is_whole) = (BTreeSet::new(), true);
        for (origin, (members, scope)) in self.origins.iter().enumerate() {
            for place in places::of(scope, &[], &members[0]).unwrap_or_default() {
                let is_bare =
                    |cpu: &u32| lives.contains_key(cpu) && !alive.contains(&(origin, *cpu));
                let Some(cpu) = place.cpu.filter(is_bare) else { continue };
                // One that cannot be opened yet is tried at the next call.
                let Ok(opened) = open_in(&place, members, scope, false) else {
                    is_whole = false;
                    continue;
                };
                opened.switches().try_for_each(Event::enable)?;
                self.groups.push(Opened { origin, ..opened });
                revived.insert(cpu);
            }
        }
        let has_run = || path.as_deref().is_some_and(cgroup_path::may_have_run);
        if cgroup.is_some() && (has_moved || !is_whole) && has_run() {
            self.mark(Missed::Cgroup, |_| true);
        }
        if has_moved {
            log::debug!("counting again in the new cgroup");
        } else if !revived.is_empty() {
            let list = cpus::format_list(&Vec::from_iter(revived));
            log::warn!("CPU {list} came online, and was not counted until now");
            self.mark(Missed::Cpu, |_| true);
        }
        Ok(has_moved)
    }
}
