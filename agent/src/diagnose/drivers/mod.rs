//! What particular drivers are known to refuse. To add a PMU, add a file and a line here.

mod breakpoint;
mod cpu;
mod probe;
mod tracepoint;

use super::Finding;
use super::experiment::Experiment;

/// `name` is the driver that was shown to have refused.
pub(super) fn explain(name: &str, experiment: &Experiment) -> Option<Finding> {
    match name {
        "breakpoint" => breakpoint::explain(experiment),
        "kprobe" | "uprobe" => probe::explain(name, experiment),
        "tracepoint" => tracepoint::explain(experiment),
        _ if experiment.pmus.cores().iter().any(|core| core.name == name) => {
            cpu::explain(experiment)
        }
        _ => None,
    }
}
