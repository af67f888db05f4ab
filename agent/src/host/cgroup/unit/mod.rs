//! Where a systemd unit's processes are.

mod name;

use std::path::{Path, PathBuf};
use std::{fs, io};

use self::name::UnitFiles;
use crate::host::cgroup;
use crate::spec::scope::Scope;

/// The name of the cgroup that a unit has or will have, which is what the other functions take.
pub fn cgroup_name(unit: &str) -> String {
    let real = UnitFiles::of_host().real_name(unit);
    // Versions of systemd differ in what they escape, and a unit keeps the name that it started with.
    let names = [name::escape(&real), real, name::escape(unit)];
    let is_plain = names.iter().all(|name| name == unit);
    names.iter().find(|name| !is_plain && cgroup(name).is_some()).unwrap_or(&names[0]).clone()
}

/// Gives a scope's unit the name of its cgroup. It fails where no unit could ever match.
pub fn resolve(scope: &mut Scope) -> io::Result<()> {
    const LACK: &str = "a unit is matched by its cgroup, and this host has no cgroup v2 mounted; \
                        boot with systemd.unified_cgroup_hierarchy=1";
    if let Some(unit) = &mut scope.unit {
        cgroup::find("/".as_ref()).map_err(|_| io::Error::other(LACK))?;
        *unit = cgroup_name(unit);
    }
    Ok(())
}

/// Why a unit matches nothing now, if it does not.
pub fn absence(unit: &str) -> Option<String> {
    let files = UnitFiles::of_host();
    cgroup(&cgroup_name(unit)).is_none().then(|| match files.find(unit) {
        Some(_) => {
            format!(
                "{} is not running, so nothing is traced until it starts",
                files.real_name(unit)
            )
        }
        None => {
            format!("no unit {unit} is running or installed, so nothing is traced until one is")
        }
    })
}

/// The directory of a unit's cgroup, which exists while the unit runs.
pub fn cgroup(name: &str) -> Option<PathBuf> {
    find_in_slices(|slice| Some(slice.join(name)).filter(|path| path.is_dir()))
}

/// Only slices lie above a unit's cgroup. Each is visited before its children are listed.
pub(super) fn find_in_slices<T>(mut visit: impl FnMut(&Path) -> Option<T>) -> Option<T> {
    let mut slices = vec![cgroup::find("/".as_ref()).ok()?];
    while let Some(slice) = slices.pop() {
        if let Some(found) = visit(&slice) {
            return Some(found);
        }
        slices.extend(children(&slice).filter(|child| child.extension() == Some("slice".as_ref())));
    }
    None
}

fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

/// A unit's processes in rising order. There are none while it is not running.
pub fn processes(name: &str) -> Vec<u32> {
    let (mut cgroups, mut pids) = (Vec::from_iter(cgroup(name)), Vec::new());
    while let Some(cgroup) = cgroups.pop() {
        let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        // A process outside this PID namespace is listed as 0.
        pids.extend(
            listed.lines().filter_map(|line| line.parse::<u32>().ok()).filter(|&pid| pid != 0),
        );
        cgroups.extend(children(&cgroup));
    }
    pids.sort_unstable();
    pids.dedup();
    pids
}
