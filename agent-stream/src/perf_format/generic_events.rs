//! The events that the kernel names for every architecture.

use perf_event_open_sys::bindings::{PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_SOFTWARE};

// Each is in the order of the kernel's numbers, with an event's other name after a space.
const HARDWARE: [&str; 10] = [
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend idle-cycles-frontend",
    "stalled-cycles-backend idle-cycles-backend",
    "ref-cycles",
];
const SOFTWARE: [&str; 12] = [
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
    "bpf-output",
    "cgroup-switches",
];
/// Each cache, with the operations that it can see.
const CACHES: [(&str, &[usize]); 7] = [
    ("L1-dcache", &[0, 1, 2]),
    ("L1-icache", &[0, 2]),
    ("LLC", &[0, 1, 2]),
    ("dTLB", &[0, 1, 2]),
    ("iTLB", &[0]),
    ("branch", &[0]),
    ("node", &[0, 1, 2]),
];
/// The names of each operation's accesses, and then of its misses.
const OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

#[derive(Clone, Debug, PartialEq)]
pub struct Generic {
    /// The event's names, the usual one first.
    pub names: Vec<String>,
    /// `PERF_TYPE_HARDWARE`, `PERF_TYPE_SOFTWARE` or `PERF_TYPE_HW_CACHE`.
    pub type_: u32,
    pub config: u64,
}

/// Every generic event, whether or not the host can count it.
pub fn all() -> Vec<Generic> {
    let mut all = Vec::new();
    for (type_, table) in [(PERF_TYPE_HARDWARE, &HARDWARE[..]), (PERF_TYPE_SOFTWARE, &SOFTWARE)] {
        for (config, names) in (0..).zip(table) {
            all.push(Generic { names: names.split(' ').map(Into::into).collect(), type_, config });
        }
    }
    for (cache, (prefix, operations)) in CACHES.into_iter().enumerate() {
        for &operation in operations {
            for (result, suffix) in OPERATIONS[operation].into_iter().enumerate() {
                let names = vec![format!("{prefix}-{suffix}")];
                let config = (cache | operation << 8 | result << 16) as u64;
                all.push(Generic { names, type_: PERF_TYPE_HW_CACHE, config });
            }
        }
    }
    all
}

/// The usual name of an attribute's event.
pub fn name_of(type_: u32, config: u64) -> Option<String> {
    // On a hybrid CPU the high half names the PMU.
    let config = if type_ == PERF_TYPE_SOFTWARE { config } else { config & u64::from(u32::MAX) };
    all()
        .into_iter()
        .find(|event| (event.type_, event.config) == (type_, config))?
        .names
        .into_iter()
        .next()
}

pub fn named(name: &str) -> Option<Generic> {
    all().into_iter().find(|event| event.names.iter().any(|known| known.eq_ignore_ascii_case(name)))
}
