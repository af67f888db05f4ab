//! Where a systemd unit's processes are.

use std::fs;
use std::path::{Path, PathBuf};

use super::cgroup_path;

/// Its directory, while it runs.
pub fn cgroup(name: &str) -> Option<PathBuf> {
    find_in_slices(|slice| Some(slice.join(name)).filter(|it| it.is_dir()))
}

/// Only slices lie above a unit's cgroup. Each is visited before its children are listed.
pub(super) fn find_in_slices<T>(mut visit: impl FnMut(&Path) -> Option<T>) -> Option<T> {
    let mut slices = vec![cgroup_path::find("/".as_ref()).ok()?];
    while let Some(slice) = slices.pop() {
        if let Some(found) = visit(&slice) {
            return Some(found);
        }
        slices.extend(children(&slice).filter(|it| it.extension() == Some("slice".as_ref())));
    }
    None
}

fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path())
}

/// Sorted, and empty while it is not running.
pub fn processes(name: &str) -> Vec<u32> {
    let (mut cgroups, mut pids) = (Vec::from_iter(cgroup(name)), Vec::new());
    while let Some(cgroup) = cgroups.pop() {
        let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        // One outside this PID namespace is listed as 0.
        pids.extend(listed.lines().filter_map(|it| it.parse::<u32>().ok()).filter(|&it| it != 0));
        cgroups.extend(children(&cgroup));
    }
    pids.sort_unstable();
    pids.dedup();
    pids
}
