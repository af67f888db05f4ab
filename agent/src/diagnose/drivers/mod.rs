//! What particular drivers are known to refuse. To add a PMU, add a file and a line here.

mod breakpoint;
mod cpu;
mod probe;
mod tracepoint;

use super::Finding;
use super::trial::Trial;

/// `name` is the driver that was shown to have refused.
pub(super) fn explain(name: &str, trial: &Trial) -> Option<Finding> {
    match name {
        "breakpoint" => breakpoint::explain(trial),
        "kprobe" | "uprobe" => probe::explain(name, trial),
        "tracepoint" => tracepoint::explain(trial),
        _ if trial.pmus.cores().iter().any(|core| core.name == name) => cpu::explain(trial),
        _ => None,
    }
}
