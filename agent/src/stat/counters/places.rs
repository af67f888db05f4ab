//! The threads and CPUs on which a scope needs an event.

use super::{Error, Member};
use crate::host::cpus;
use crate::host::threads::Lineage;
use crate::perf::Target;
use crate::spec::scope::{Scope, Tasks};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub target: Target,
    pub cpu: Option<u32>,
    pub starts_at_exec: bool,
    /// A thread that the user did not name, and whose exit is no error.
    pub may_vanish: bool,
}

/// `lineages` stand for the scope's processes.
pub(super) fn of(
    scope: &Scope,
    lineages: &[Lineage],
    leader: &Member,
) -> Result<Vec<Place>, Error> {
    let tasks = |tids: Vec<u32>| tids.into_iter().map(Target::Task).collect();
    let targets: Vec<_> = match &scope.tasks {
        Tasks::All => vec![Target::Everything],
        Tasks::Cgroup(path) => vec![Target::Cgroup(path.clone())],
        Tasks::Command(pid) => tasks(vec![*pid]),
        Tasks::Threads(tids) => tasks(tids.clone()),
        Tasks::Processes(pids) => {
            let mut tids = Vec::new();
            lineages.iter().try_for_each(|it| it.threads().map(|threads| tids.extend(threads)))?;
            // With none left, the kernel refuses the first, and that is explained like any refusal.
            tids.extend(pids.first().filter(|_| tids.is_empty()));
            tasks(tids)
        }
    };
    let cpus = match (&scope.cpus, &leader.cpus) {
        (None, _) if !scope.is_per_cpu() => vec![None],
        (Some(cpus), None) | (None, Some(cpus)) => cpus.iter().copied().map(Some).collect(),
        (Some(asked), Some(served)) => {
            asked.iter().filter(|cpu| served.contains(cpu)).copied().map(Some).collect()
        }
        (None, None) => cpus::online()?.into_iter().map(Some).collect(),
    };
    if cpus.is_empty() {
        let served = cpus::format_list(leader.cpus.as_deref().unwrap_or_default());
        return Err(Error::NoCpu(leader.request.event.clone(), served));
    }
    let starts_at_exec = matches!(scope.tasks, Tasks::Command(_));
    let may_vanish = matches!(scope.tasks, Tasks::Processes(_));
    let on_cpus = |target: Target| {
        cpus.iter().map(move |&cpu| Place {
            target: target.clone(),
            cpu,
            starts_at_exec,
            may_vanish,
        })
    };
    Ok(targets.into_iter().flat_map(on_cpus).collect())
}
