//! Readers of tracefs, sysfs and procfs. Each takes a root path, so that tests can use a fixture.

pub mod available;
pub mod btf;
pub mod cgroup_path;
pub mod consumers;
pub mod cpus;
pub mod elf;
pub mod features;
pub mod hotplug;
pub mod kallsyms;
pub mod launch;
pub mod links;
pub mod local;
pub mod mapped;
pub mod memory;
pub mod mounts;
pub mod path_pattern;
pub mod pmu;
pub mod policy;
pub mod setuid;
pub mod starts;
pub mod threads;
pub mod tracefs;
pub mod unit;
