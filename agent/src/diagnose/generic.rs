//! Why the kernel's generic checks refuse an event.

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::experiment::Experiment;
use super::{Finding, privilege};
use crate::host::cpus;
use crate::perf::{Target, abi};

pub(super) fn explain(experiment: &Experiment) -> Option<Finding> {
    if !experiment.reaches_kernel {
        return Some(privilege::unreachable_call("perf_event_open", &experiment.policy));
    }
    match experiment.errno() {
        Errno::MFILE => Some(descriptor_limit()),
        Errno::NFILE => Some(Finding::shown(
            "the machine has too many open files",
            "raise the sysctl fs.file-max",
        )),
        Errno::SRCH => no_such_task(experiment),
        Errno::ACCESS | Errno::PERM => Some(privilege::event(experiment)),
        Errno::NOENT => no_pmu(experiment).or_else(|| cgroup_without_controller(experiment)),
        _ => [missing_cpu, rate, uncore_for_a_task, too_new, sampling]
            .iter()
            .find_map(|check| check(experiment)),
    }
}

pub(super) fn descriptor_limit() -> Finding {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    Finding::shown(
        format!(
            "the hard limit of {limit} open descriptors is reached; an event takes one for each CPU or thread"
        ),
        "raise it with `ulimit -n` or LimitNOFILE=, or use fewer events",
    )
}

fn no_such_task(experiment: &Experiment) -> Option<Finding> {
    let Target::Task(tid) = experiment.request().target else { return None };
    Some(Finding::shown(
        format!("there is no running process or thread {tid} in this PID namespace"),
        "give the id that `ps` shows here",
    ))
}

fn no_pmu(experiment: &Experiment) -> Option<Finding> {
    let is_hardware = [abi::PERF_TYPE_HARDWARE, abi::PERF_TYPE_HW_CACHE, abi::PERF_TYPE_RAW]
        .contains(&experiment.request().attr.type_);
    (is_hardware && experiment.pmus.cores().is_empty()).then(|| {
        Finding::shown(
            "this host has no CPU PMU, as is usual in a virtual machine",
            "use a software event such as cpu-clock, or have the hypervisor expose a PMU",
        )
    })
}

fn cgroup_without_controller(experiment: &Experiment) -> Option<Finding> {
    let Target::Cgroup(path) = &experiment.request().target else { return None };
    let root =
        path.ancestors().take_while(|directory| directory.join("cgroup.procs").exists()).last()?;
    let root = root.display();
    experiment.opens(|request| request.target = Target::Everything).then(|| {
        Finding::shown(
            "this cgroup lacks the perf_event controller, which the kernel hands down only once another is enabled, and not while cgroup v1 has it",
            format!("`echo +pids > {root}/cgroup.subtree_control`, or unmount perf_event's v1 hierarchy"),
        )
    })
}

fn missing_cpu(experiment: &Experiment) -> Option<Finding> {
    let (cpu, online) = (experiment.request().cpu?, cpus::online().ok()?);
    let choose = format!("choose from -C {}", cpus::format_list(&online));
    if online.contains(&cpu) {
        None
    } else if cpus::present().ok()?.contains(&cpu) {
        let fix = format!("{choose}, or `echo 1 > /sys/devices/system/cpu/cpu{cpu}/online`");
        Some(Finding::shown(format!("CPU {cpu} is offline"), fix))
    } else {
        Some(Finding::shown(format!("this host has no CPU {cpu}"), choose))
    }
}

fn rate(experiment: &Experiment) -> Option<Finding> {
    let attr = &experiment.request().attr;
    let (rate, limit) = (attr.sample_freq, experiment.policy.max_sample_rate?);
    if attr.freq() == 0 {
        return (rate > i64::MAX as u64)
            .then(|| Finding::shown("a period must be below 2^63", "use a smaller -c"));
    }
    (rate > limit).then(|| {
        Finding::shown(
            format!("{rate} Hz is above kernel.perf_event_max_sample_rate, which is {limit}"),
            format!("use -F {limit}, or raise that sysctl"),
        )
    })
}

fn uncore_for_a_task(experiment: &Experiment) -> Option<Finding> {
    let pmu = experiment.pmu().filter(|_| experiment.is_uncore_for_a_task())?;
    Some(Finding::shown(
        format!(
            "{} counts for a whole package or device, so it cannot follow a task or a cgroup",
            pmu.name
        ),
        "use -a",
    ))
}

/// The parts of an attribute that came after Linux 5.10, with the release that added each.
fn too_new(experiment: &Experiment) -> Option<Finding> {
    type Clear = fn(&mut abi::perf_event_attr);
    let additions: [(&str, &str, Clear); 6] = [
        ("build_id", "5.12", |attr| attr.set_build_id(0)),
        ("inherit_thread", "5.13", |attr| attr.set_inherit_thread(0)),
        ("remove_on_exec", "5.13", |attr| attr.set_remove_on_exec(0)),
        ("PERF_FORMAT_LOST", "6.0", |attr| attr.read_format &= !u64::from(abi::PERF_FORMAT_LOST)),
        ("config3", "6.3", |attr| attr.config3 = 0),
        ("config4", "6.19", |attr| attr.config4 = 0),
    ];
    let (field, release, _) = additions
        .iter()
        .find(|(_, _, clear)| experiment.opens(|request| clear(&mut request.attr)))?;
    (!experiment.opens(|_| {})).then(|| {
        Finding::shown(
            format!("the attribute is too new for this kernel, which does not know {field}"),
            format!("leave out {field}, or use Linux {release} or later"),
        )
    })
}

fn sampling(experiment: &Experiment) -> Option<Finding> {
    let pmu = experiment.pmu().filter(|_| experiment.errno() == Errno::OPNOTSUPP)?;
    (!experiment.opens(|_| {}) && experiment.opens(|request| request.attr.sample_period = 0)).then(
        || {
            Finding::shown(
                format!("the {} PMU has no interrupt, so it can count but not sample", pmu.name),
                "count it with `tripline stat`",
            )
        },
    )
}
