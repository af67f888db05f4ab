//! What the agent reads from this host, through procfs, sysfs, tracefs and ELF files.

pub mod available;
pub mod cgroup;
pub mod cpus;
pub mod elf;
pub mod files;
pub mod kernel;
pub mod process;
