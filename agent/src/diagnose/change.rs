//! The smallest change that makes an event open.

use super::experiment::Experiment;
use super::{Finding, Refuser};
use crate::perf::{Request, Target, abi};

struct Remedy {
    apply: fn(&Experiment, &mut Request),
    /// In this text, `PMU` stands for the PMU's name.
    cause: &'static str,
    fix: &'static str,
}

/// The remedies that give up least come first.
const REMEDIES: &[Remedy] = &[
    Remedy {
        apply: |_, request| request.attr.set_precise_ip(0),
        cause: "PMU cannot record this event that precisely",
        fix: "use fewer `p` modifiers",
    },
    Remedy {
        apply: |_, Request { attr, .. }| {
            attr.set_exclude_host(0);
            attr.set_exclude_guest(0);
            attr.set_exclude_idle(0);
        },
        cause: "PMU cannot leave out hosts, guests or idle time",
        fix: "drop the G, H and I modifiers",
    },
    Remedy {
        apply: |_, Request { attr, .. }| {
            attr.set_exclude_user(0);
            attr.set_exclude_kernel(0);
            attr.set_exclude_hv(0);
        },
        cause: "PMU cannot count user and kernel mode apart",
        fix: "drop the u, k and h modifiers",
    },
    Remedy {
        apply: |_, Request { attr, .. }| {
            attr.set_pinned(0);
            attr.set_exclusive(0);
        },
        cause: "this event cannot be pinned or have PMU to itself",
        fix: "drop the D and e modifiers",
    },
    Remedy {
        apply: |_, Request { attr, .. }| {
            attr.sample_type &= !u64::from(
                abi::PERF_SAMPLE_CALLCHAIN
                    | abi::PERF_SAMPLE_STACK_USER
                    | abi::PERF_SAMPLE_REGS_USER,
            );
        },
        cause: "PMU cannot record stacks for this event",
        fix: "leave out -g and call-graph=",
    },
    Remedy {
        apply: |_, Request { attr, .. }| {
            (attr.sample_period, attr.sample_type) = (0, 0);
            attr.set_freq(0);
        },
        cause: "PMU can count this event but not sample it at this rate, or at all",
        fix: "count it with `tripline stat`",
    },
    Remedy {
        apply: |experiment, request| experiment.on_a_cpu(request, Target::Everything),
        cause: "PMU counts this event only for whole CPUs",
        fix: "use -a or -C",
    },
];

/// Tries each change alone, then each pair, then one of the PMU's own events.
pub(super) fn smallest(experiment: &Experiment, refuser: &Refuser) -> Option<Finding> {
    if experiment.opens(|_| {}) {
        return Some(Finding::likely(
            "something else held what it needs: it opens now, on its own",
            "try again, or with fewer events at once",
        ));
    }
    let pmu = match refuser {
        Refuser::Driver(name) => format!("the {name} PMU"),
        _ => "this host".to_owned(),
    };
    let singles = REMEDIES.iter().map(|change| vec![change]);
    let pairs = REMEDIES
        .iter()
        .enumerate()
        .flat_map(|(at, a)| REMEDIES[..at].iter().map(move |b| vec![b, a]));
    let works = |remedies: &Vec<&Remedy>| {
        experiment
            .opens(|request| remedies.iter().for_each(|change| (change.apply)(experiment, request)))
    };
    let Some(remedies) = singles.chain(pairs).find(works) else {
        return another_config(experiment, &pmu);
    };
    let join = |part: fn(&&Remedy) -> &'static str| {
        remedies.iter().map(part).collect::<Vec<_>>().join(", and ")
    };
    Some(Finding::shown(
        join(|remedy| remedy.cause).replace("PMU", &pmu),
        join(|remedy| remedy.fix),
    ))
}

/// Shows that the event's number is at fault, when the PMU takes another with all else equal.
fn another_config(experiment: &Experiment, pmu: &str) -> Option<Finding> {
    let config = experiment.request().attr.config;
    let name = experiment.pmu()?.name;
    (0..4)
        .any(|other| other != config && experiment.opens(|request| request.attr.config = other))
        .then(|| {
            Finding::shown(
                format!("{pmu} has no event with config {config:#x}"),
                format!("choose one that `tripline list` shows for {name}"),
            )
        })
}

pub(super) fn leave_group(experiment: &Experiment) -> Option<Finding> {
    let (event, before) = (&experiment.request().event, experiment.error.group.len());
    let is_out_of_slots = experiment.errno() == rustix::io::Errno::NOSPC;
    (before > 0 && !is_out_of_slots && experiment.opens(|_| {})).then(|| {
        Finding::shown(
            format!(
                "it opens alone, but cannot be scheduled with the {before} before it in its group, \
                 which must fit on one PMU's counters at once"
            ),
            format!("move {event} out of the group"),
        )
    })
}
