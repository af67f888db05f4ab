//! Whose events are wanted.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    pub tasks: Tasks,
    /// Sorted. `None` is every CPU.
    pub cpus: Option<Vec<u32>>,
    /// Whether tasks that those in scope start later are in scope too.
    pub inherit: bool,
    /// The user named no scope, which is not enough for a watch on a user address.
    pub is_default: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Tasks {
    All,
    /// A launched command that is still held. It is in scope from its `execve` on.
    Command(u32),
    /// With all their threads. Sorted, without repeats.
    Processes(Vec<u32>),
    /// Sorted, without repeats.
    Threads(Vec<u32>),
    /// A directory of a mounted cgroup2 file system, with its descendants.
    Cgroup(PathBuf),
}
