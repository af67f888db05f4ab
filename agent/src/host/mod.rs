//! Readers of tracefs, sysfs and procfs. Each takes a root path, so that tests can use a fixture.

pub mod tracefs;

pub mod unit;

pub mod elf;

pub mod kallsyms;

pub mod mapped;

pub mod btf;

pub mod consumers;

pub mod cpus;

pub mod pmu;

pub mod threads;

pub mod cgroup_path;

pub mod policy;

pub mod memory;

pub mod available;
