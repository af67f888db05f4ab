//! How much more memory the agent can take without meeting the OOM killer.

use std::fs;
use std::path::Path;

use procfs::{Current, Meminfo};

pub fn on_machine() -> Option<u64> {
    Meminfo::current().ok()?.mem_available
}

/// The bytes that the machine has to spare, or the lowest limit of the agent's cgroups if that is
/// less.
pub fn memory() -> u64 {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let limit = |cgroup: &Path| {
        let file = Path::new("/sys/fs/cgroup").join(cgroup).join("memory.max");
        fs::read_to_string(file).ok()?.trim().parse().ok()
    };
    Path::new(own).ancestors().filter_map(limit).chain(on_machine()).min().unwrap_or(u64::MAX)
}
