//! What the agent reads from this host, through procfs, sysfs, tracefs and ELF files.

pub mod available;
pub mod cgroup;
pub mod cpus;
pub mod elf;
pub mod files;
pub mod kernel;
pub mod process;

// Former names.
pub use self::cgroup as cgroup_path;
pub use self::cgroup::{monitor as starts, unit};
pub use self::cpus::hotplug;
pub use self::files::{links, mounts, path_pattern};
pub use self::kernel::{btf, features, kallsyms, pmu, policy, tracefs};
pub use self::process::{consumers, launch, mapped, memory, setuid, threads};
