//! Why the PMU inside a CPU refuses an event.

use rustix::io::Errno;

use crate::diagnose::Finding;
use crate::diagnose::experiment::Experiment;
use crate::perf::abi;

pub(super) fn explain(experiment: &Experiment) -> Option<Finding> {
    let attr = &experiment.request().attr;
    let is_generic = [abi::PERF_TYPE_HARDWARE, abi::PERF_TYPE_HW_CACHE].contains(&attr.type_);
    // Cycles are the event that every CPU has. The high half of `config` keeps the PMU.
    let counts_cycles = || {
        experiment.opens(|request| {
            request.attr.type_ = abi::PERF_TYPE_HARDWARE;
            request.attr.config &= !u64::from(abi::PERF_HW_EVENT_MASK);
        })
    };
    match experiment.errno() {
        Errno::NOENT | Errno::INVAL | Errno::OPNOTSUPP if is_generic && counts_cycles() => {
            Some(Finding::shown(
                "this CPU has no counter for that event",
                "choose one that `tripline list` shows, or give this CPU's own code as rNNN",
            ))
        }
        Errno::BUSY => Some(Finding::likely(
            "another profiler or the firmware has reserved the counters",
            "stop the other profiler, and look in the kernel's log",
        )),
        _ => None,
    }
}
