//! The smallest change that makes an event open.

use super::trial::Trial;
use super::{Finding, Refuser};
use crate::perf::{Request, Target, abi};

struct Change {
    apply: fn(&Trial, &mut Request),
    /// `PMU` stands for its name.
    cause: &'static str,
    fix: &'static str,
}

/// Those that give up least come first.
const CHANGES: &[Change] = &[
    Change {
        apply: |_, request| request.attr.set_precise_ip(0),
        cause: "PMU cannot record this event that precisely",
        fix: "use fewer `p` modifiers",
    },
    Change {
        apply: |_, Request { attr, .. }| {
            attr.set_exclude_host(0);
            attr.set_exclude_guest(0);
            attr.set_exclude_idle(0);
        },
        cause: "PMU cannot leave out hosts, guests or idle time",
        fix: "drop the G, H and I modifiers",
    },
    Change {
        apply: |_, Request { attr, .. }| {
            attr.set_exclude_user(0);
            attr.set_exclude_kernel(0);
            attr.set_exclude_hv(0);
        },
        cause: "PMU cannot count user and kernel mode apart",
        fix: "drop the u, k and h modifiers",
    },
    Change {
        apply: |_, Request { attr, .. }| {
            attr.set_pinned(0);
            attr.set_exclusive(0);
        },
        cause: "this event cannot be pinned or have PMU to itself",
        fix: "drop the D and e modifiers",
    },
    Change {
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
    Change {
        apply: |_, Request { attr, .. }| {
            (attr.sample_period, attr.sample_type) = (0, 0);
            attr.set_freq(0);
        },
        cause: "PMU can count this event but not sample it at this rate, or at all",
        fix: "count it with `tripline stat`",
    },
    Change {
        apply: |trial, request| trial.on_a_cpu(request, Target::Everything),
        cause: "PMU counts this event only for whole CPUs",
        fix: "use -a or -C",
    },
];

/// Tries each change alone, then each pair, then one of the PMU's own events.
pub(super) fn smallest(trial: &Trial, refuser: &Refuser) -> Option<Finding> {
    if trial.opens(|_| {}) {
        return Some(Finding::likely(
            "something else held what it needs: it opens now, on its own",
            "try again, or with fewer events at once",
        ));
    }
    let pmu = match refuser {
        Refuser::Driver(name) => format!("the {name} PMU"),
        _ => "this host".to_owned(),
    };
    let singles = CHANGES.iter().map(|change| vec![change]);
    let pairs = CHANGES
        .iter()
        .enumerate()
        .flat_map(|(at, a)| CHANGES[..at].iter().map(move |b| vec![b, a]));
    let works = |changes: &Vec<&Change>| {
        trial.opens(|request| changes.iter().for_each(|change| (change.apply)(trial, request)))
    };
    let Some(changes) = singles.chain(pairs).find(works) else {
        return another_config(trial, &pmu);
    };
    let join = |part: fn(&&Change) -> &'static str| {
        changes.iter().map(part).collect::<Vec<_>>().join(", and ")
    };
    Some(Finding::shown(join(|it| it.cause).replace("PMU", &pmu), join(|it| it.fix)))
}

/// Shows that the event's number is at fault, when the PMU takes another with all else equal.
fn another_config(trial: &Trial, pmu: &str) -> Option<Finding> {
    let config = trial.request().attr.config;
    let name = trial.pmu()?.name;
    (0..4).any(|other| other != config && trial.opens(|request| request.attr.config = other)).then(
        || {
            Finding::shown(
                format!("{pmu} has no event with config {config:#x}"),
                format!("choose one that `tripline list` shows for {name}"),
            )
        },
    )
}

pub(super) fn leave_group(trial: &Trial) -> Option<Finding> {
    let (event, before) = (&trial.request().event, trial.error.group.len());
    let is_out_of_slots = trial.errno() == rustix::io::Errno::NOSPC;
    (before > 0 && !is_out_of_slots && trial.opens(|_| {})).then(|| {
        Finding::shown(
            format!(
                "it opens alone, but cannot be scheduled with the {before} before it in its group, \
                 which must fit on one PMU's counters at once"
            ),
            format!("move {event} out of the group"),
        )
    })
}
