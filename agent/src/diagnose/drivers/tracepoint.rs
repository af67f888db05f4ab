//! Why the kernel refuses a tracepoint.

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::diagnose::experiment::Experiment;
use crate::diagnose::{Finding, privilege};

pub(super) fn explain(experiment: &Experiment) -> Option<Finding> {
    let policy = &experiment.policy;
    let is_denied = matches!(experiment.errno(), Errno::PERM | Errno::ACCESS);
    (is_denied && !policy.grants(CapabilitySet::PERFMON)).then(|| {
        Finding::shown(
            format!("this tracepoint's data needs CAP_PERFMON, {}", privilege::lacking(policy)),
            privilege::grant(&["CAP_PERFMON"], policy),
        )
    })
}
