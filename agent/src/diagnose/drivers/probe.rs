//! Why the kernel refuses a kprobe or a uprobe.

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::diagnose::experiment::Experiment;
use crate::diagnose::{Finding, privilege};

/// The kernel's own ENOTSUPP, which has no name outside it.
const UNSUPPORTED_INSTRUCTION: Errno = Errno::from_raw_os_error(524);

pub(super) fn explain(driver: &str, experiment: &Experiment) -> Option<Finding> {
    let policy = &experiment.policy;
    let place = experiment.request().probe_text.as_ref()?.to_bytes().escape_ascii();
    let is_kprobe = driver == "kprobe";
    let needs = |capability| {
        let cause =
            format!("on this kernel a {driver} needs {capability}, {}", privilege::lacking(policy));
        Some(Finding::shown(cause, privilege::grant(&[capability], policy)))
    };
    match experiment.errno() {
        Errno::ACCESS if is_kprobe && !policy.grants(CapabilitySet::PERFMON) => {
            needs("CAP_PERFMON")
        }
        Errno::ACCESS if !policy.grants(CapabilitySet::SYS_ADMIN) => needs("CAP_SYS_ADMIN"),
        Errno::PERM if is_kprobe => privilege::lockdown("kprobes", policy),
        Errno::NOENT if is_kprobe => Some(Finding::shown(
            format!(
                "the kernel has no function {place}; it may be inlined, or in a module that is not loaded"
            ),
            "choose a name from /proc/kallsyms",
        )),
        Errno::ADDRNOTAVAIL if is_kprobe => Some(Finding::shown(
            format!("the kernel has several functions named {place}"),
            "probe a caller or a callee whose name is unique",
        )),
        Errno::INVAL if is_kprobe => Some(Finding::likely(
            format!(
                "{place} is not code, or is code that the kernel needs in order to handle probes"
            ),
            "probe one of its callers",
        )),
        Errno::ILSEQ | UNSUPPORTED_INSTRUCTION => Some(Finding::likely(
            "the offset is not the start of an instruction that the kernel can probe",
            "probe another offset or another function",
        )),
        _ => None,
    }
}
