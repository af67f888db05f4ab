//! Tracepoints.

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::diagnose::trial::Trial;
use crate::diagnose::{Finding, privilege};

pub(super) fn explain(trial: &Trial) -> Option<Finding> {
    let policy = &trial.policy;
    let is_denied = matches!(trial.errno(), Errno::PERM | Errno::ACCESS);
    (is_denied && !policy.grants(CapabilitySet::PERFMON)).then(|| {
        Finding::shown(
            format!("this tracepoint's data needs CAP_PERFMON, {}", privilege::lacking(policy)),
            privilege::grant(&["CAP_PERFMON"], policy),
        )
    })
}
