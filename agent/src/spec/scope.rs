//! Whose events are wanted.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    pub tasks: Tasks,
    /// A systemd unit, across its restarts. The programs apply it; `tasks` then says only where
    /// perf events are opened.
    pub unit: Option<String>,
    /// The CPUs in rising order, or `None` for all.
    pub cpus: Option<Vec<u32>>,
    /// Whether tasks that those in scope start later are in scope too.
    pub inherit: bool,
    /// The user named no scope, which is not enough for a watchpoint on a user address.
    pub is_default: bool,
    /// What [`Tasks::Command`] is about to run.
    pub program: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Tasks {
    All,
    /// A launched command that is still held. It is in scope from its `execve` on.
    Command(u32),
    /// Distinct processes, with all their threads. Those that were named come first, and then the
    /// descendants that they had at the start, any of which may have gone since.
    Processes(Vec<u32>),
    /// Distinct threads, in rising order.
    Threads(Vec<u32>),
    /// A directory of a mounted cgroup2 file system, with its descendants.
    Cgroup(PathBuf),
}

impl Scope {
    /// Whether events are opened on CPUs rather than on tasks.
    pub fn is_per_cpu(&self) -> bool {
        matches!(self.tasks, Tasks::All | Tasks::Cgroup(_))
    }

    /// Returns the processes or threads that are in it at the start.
    pub fn ids(&self) -> &[u32] {
        match &self.tasks {
            Tasks::Command(pid) => std::slice::from_ref(pid),
            Tasks::Processes(ids) | Tasks::Threads(ids) => ids,
            Tasks::All | Tasks::Cgroup(_) => &[],
        }
    }
}
