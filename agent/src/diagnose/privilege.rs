//! Which permission is missing, and the least that would do.

use rustix::thread::CapabilitySet;

use super::Finding;
use super::experiment::{Experiment, harmless_request};
use crate::host::kernel::policy::Policy;
use crate::perf::Target;

/// How to give this program capabilities, named as in `CAP_BPF`.
pub(super) fn grant(capabilities: &[&str], policy: &Policy) -> String {
    let names = capabilities.join(" and ");
    if policy.in_user_namespace {
        return format!("run outside the user namespace, with {names}");
    }
    let program = std::env::current_exe().unwrap_or_else(|_| "tripline".into());
    let list = capabilities.join(",").to_lowercase();
    format!("grant {names} (`setcap {list}+ep {}`) or run as root", program.display())
}

/// The end of a sentence that says what is needed.
pub(super) fn lacking(policy: &Policy) -> &'static str {
    match policy.in_user_namespace {
        true => "and capabilities held in a user namespace do not count",
        false => "which this process lacks",
    }
}

/// Explains a system call that failed before it checked its arguments.
pub(super) fn unreachable_call(call: &str, policy: &Policy) -> Finding {
    if policy.has_seccomp_filter {
        return Finding::shown(
            format!("a seccomp filter blocks {call}"),
            format!(
                "allow {call} in the container's seccomp profile or the unit's SystemCallFilter="
            ),
        );
    }
    Finding::likely(
        format!("this kernel was built without {call}"),
        "use a distribution's stock kernel",
    )
}

pub(super) fn lockdown(what: &str, policy: &Policy) -> Option<Finding> {
    let cause = format!("kernel lockdown is at confidentiality, which forbids {what}");
    let fix = "boot with lockdown=integrity";
    match policy.is_locked_down {
        Some(true) => Some(Finding::shown(cause, fix)),
        Some(false) => None,
        None => Some(Finding::likely(cause, fix)),
    }
}

pub(super) fn security_module() -> Finding {
    Finding::likely(
        "a security module such as SELinux or AppArmor denies it: this process has the capabilities",
        "look for the denial in the audit log",
    )
}

pub(super) fn event(experiment: &Experiment) -> Finding {
    let policy = &experiment.policy;
    let (paranoid, lacking) = (policy.paranoid.unwrap_or(2), lacking(policy));
    let has_perfmon = policy.grants(CapabilitySet::PERFMON);
    if paranoid >= 3
        && !policy.grants(CapabilitySet::SYS_ADMIN)
        && (experiment.open)(&[harmless_request()]).is_err()
    {
        let and_then = if has_perfmon { "" } else { " and use CAP_PERFMON or user-mode events" };
        return Finding::shown(
            format!(
                "kernel.perf_event_paranoid is {paranoid}, at which every event needs CAP_SYS_ADMIN, {lacking}"
            ),
            format!(
                "`sysctl kernel.perf_event_paranoid=2`{and_then}, or {}",
                grant(&["CAP_SYS_ADMIN"], policy)
            ),
        );
    }
    if has_perfmon {
        let is_locked_down = policy.is_locked_down == Some(true);
        return lockdown("this event", policy)
            .filter(|_| is_locked_down)
            .unwrap_or_else(security_module);
    }

    let request = experiment.request();
    let grant = grant(&["CAP_PERFMON"], policy);
    let in_user_mode = |target: Target| {
        experiment.opens(|request| {
            request.attr.set_exclude_kernel(1);
            request.attr.set_exclude_hv(1);
            request.target = target;
        })
    };
    let needs = |what: &str| {
        format!("at kernel.perf_event_paranoid {paranoid}, {what} needs CAP_PERFMON, {lacking}")
    };
    match request.target {
        Target::Task(_) if in_user_mode(request.target.clone()) => Finding::shown(
            needs("kernel mode"),
            format!("add the modifier :u for user mode alone, or {grant}"),
        ),
        Target::Task(tid) if in_user_mode(Target::Task(0)) => Finding::shown(
            format!(
                "task {tid} is another user's or is privileged, so it needs CAP_PERFMON, {lacking}"
            ),
            format!("run as its owner, or {grant}"),
        ),
        Target::Task(_) if request.attr.exclude_kernel() == 0 && paranoid >= 2 => {
            Finding::shown(needs("kernel mode"), grant)
        }
        Target::Task(_) => Finding::likely(needs("this event"), grant),
        _ => Finding::shown(needs("observing a whole CPU or a cgroup"), grant),
    }
}
