//! What this process is allowed, and the settings that decide it.

use std::fs;

use rustix::thread::{CapabilitySet, capabilities};

#[derive(Clone, Debug)]
pub struct Policy {
    /// The sysctl `kernel.perf_event_paranoid`, which a kernel without perf events lacks.
    pub paranoid: Option<i32>,
    /// The sysctl `kernel.perf_event_max_sample_rate`.
    pub max_sample_rate: Option<u64>,
    /// The capabilities that the kernel honours for tracing. Inside a user namespace there are
    /// none.
    pub capabilities: CapabilitySet,
    pub in_user_namespace: bool,
    pub has_seccomp_filter: bool,
    /// Whether lockdown is at `confidentiality`, if securityfs says.
    pub is_locked_down: Option<bool>,
}

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok()
}

/// A number under `/proc/sys/kernel`.
pub fn sysctl<T: std::str::FromStr>(name: &str) -> Option<T> {
    read(&format!("/proc/sys/kernel/{name}"))?.trim().parse().ok()
}

impl Policy {
    pub fn read() -> Self {
        let is_identity = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
        let in_user_namespace = !read("/proc/self/uid_map").is_none_or(is_identity);
        let held = capabilities(None).ok().filter(|_| !in_user_namespace);
        Self {
            paranoid: sysctl("perf_event_paranoid"),
            max_sample_rate: sysctl("perf_event_max_sample_rate"),
            capabilities: held.map_or(CapabilitySet::empty(), |sets| sets.effective),
            in_user_namespace,
            has_seccomp_filter: read("/proc/self/status")
                .is_some_and(|status| status.contains("\nSeccomp:\t2")),
            is_locked_down: read("/sys/kernel/security/lockdown")
                .map(|modes| modes.contains("[confidentiality]")),
        }
    }

    /// `CAP_SYS_ADMIN` stands in for `CAP_PERFMON` and `CAP_BPF`.
    pub fn grants(&self, capability: CapabilitySet) -> bool {
        self.capabilities.intersects(capability | CapabilitySet::SYS_ADMIN)
    }
}
