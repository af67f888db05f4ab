//! The threads of a process, and its descendants.

mod blocked;

use std::collections::HashSet;
use std::{fs, io};

pub use self::blocked::BlockedThread;
use crate::spec::scope::{Scope, Tasks};

/// A process in scope, with the descendants that it has started since the scope was listed. They
/// are too young to be in that list, and too old to inherit the events that are opened on it now.
#[derive(Clone, Debug)]
pub struct Lineage {
    pub pid: u32,
    /// The processes that the scope lists, or `None` if descendants are not wanted.
    listed: Option<Vec<u32>>,
    only_forks: bool,
}

impl Lineage {
    pub fn alone(pid: u32) -> Self {
        Self { pid, listed: None, only_forks: false }
    }

    pub fn of(pid: u32, scope: &Scope) -> Self {
        let has_descendants = scope.inherit && matches!(scope.tasks, Tasks::Processes(_));
        Self { listed: has_descendants.then(|| scope.ids().into()), ..Self::alone(pid) }
    }

    /// Leaves out those that have run another program since, and so have other addresses.
    pub fn only_forks(self) -> Self {
        Self { only_forks: true, ..self }
    }

    /// The descendants that are not in the scope's list.
    pub fn newcomers(&self) -> Vec<u32> {
        let mut found =
            self.listed.as_ref().map_or(Vec::new(), |listed| descendants(&[self.pid], listed));
        // The auxiliary vector holds addresses, which a fork keeps and an exec changes.
        let auxv = |pid| fs::read(format!("/proc/{}/auxv", live(pid))).ok();
        found.retain(|&child| !self.only_forks || auxv(child) == auxv(self.pid));
        found
    }

    /// The threads of the process and its newcomers, in rising order. It is empty once all have
    /// gone.
    pub fn threads(&self) -> io::Result<Vec<u32>> {
        let mut tids = Vec::new();
        for pid in self.newcomers().into_iter().chain([self.pid]) {
            match of_process(pid) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                threads => tids.extend(threads?),
            }
        }
        tids.sort_unstable();
        Ok(tids)
    }
}

/// The ids of a process's threads, in rising order. A process that has gone gives `NotFound`.
pub fn of_process(pid: u32) -> io::Result<Vec<u32>> {
    let entries =
        fs::read_dir(format!("/proc/{pid}/task")).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                io::Error::new(error.kind(), format!("there is no process {pid}"))
            }
            kind => {
                io::Error::new(kind, format!("cannot list the threads of process {pid}: {error}"))
            }
        })?;
    let mut tids: Vec<u32> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    tids.sort_unstable();
    Ok(tids)
}

/// A zombie is still listed, but has no mount namespace.
pub fn is_alive(tid: u32) -> bool {
    fs::File::open(format!("/proc/{tid}/mounts")).is_ok()
}

/// The id under which `/proc` shows a process's memory, program and root. That is its own, until
/// its main thread exits and leaves others running.
pub fn live(pid: u32) -> u32 {
    let other = || of_process(pid).ok()?.into_iter().find(|&tid| is_alive(tid));
    if is_alive(pid) { pid } else { other().unwrap_or(pid) }
}

/// The running descendants of `roots`, parents first. The walk does not enter this process, or
/// any of `barred`.
pub fn descendants(roots: &[u32], barred: &[u32]) -> Vec<u32> {
    let mut seen: HashSet<_> = roots.iter().chain(barred).copied().collect();
    seen.insert(std::process::id());
    let (mut found, mut next) = (roots.to_vec(), 0);
    // Without `CONFIG_PROC_CHILDREN`, only a scan of all processes can tell.
    let parents = (!fs::exists("/proc/thread-self/children").unwrap_or(false)).then(parents);
    while let Some(&parent) = found.get(next) {
        let children = match &parents {
            Some(all) => all
                .iter()
                .filter_map(|&(pid, its_parent)| (its_parent == parent).then_some(pid))
                .collect(),
            None => children(parent),
        };
        found.extend(
            children.into_iter().filter(|&child| seen.insert(child) && is_alive(live(child))),
        );
        next += 1;
    }
    found.split_off(roots.len())
}

fn children(pid: u32) -> Vec<u32> {
    let list = |tid| fs::read_to_string(format!("/proc/{pid}/task/{tid}/children")).ok();
    let lists: String = of_process(pid).into_iter().flatten().filter_map(list).collect();
    lists.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// Each process, with its parent.
fn parents() -> Vec<(u32, u32)> {
    let all = processes().into_iter().flatten();
    all.filter_map(|pid| Some((pid, parent(pid)?))).collect()
}

pub fn parent(pid: u32) -> Option<u32> {
    status(pid, "PPid:")
}

/// Every process, read as the iterator advances.
pub fn processes() -> io::Result<impl Iterator<Item = u32>> {
    Ok(fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

fn status(tid: u32, key: &str) -> Option<u32> {
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix(key))?.trim().parse().ok()
}

/// The processes that these threads belong to, each once.
pub fn processes_of(tids: &[u32]) -> Vec<u32> {
    let process = |&tid: &u32| status(tid, "Tgid:");
    let mut seen = HashSet::new();
    tids.iter().filter_map(process).filter(|&pid| seen.insert(pid)).collect()
}
