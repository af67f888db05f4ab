//! Finds out by experiment who refused an event and why. One errno stands for dozens of causes,
//! so the request is repeated with one thing changed at a time, disabled, and closed at once.

pub mod capture;
mod change;
mod drivers;
pub mod error_chain;
mod experiment;
mod generic;
mod privilege;
#[cfg(test)]
mod tests;

use std::fmt;

use experiment::Experiment;
use serde::Serialize;

use crate::host::kernel::pmu::Pmus;
use crate::host::kernel::policy::Policy;
use crate::host::process::launch::Child;
use crate::perf;
use crate::perf::{OpenError, Request, Target};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Explanation {
    /// The failure itself, such as `cannot open EVENT (ERRNO)`.
    pub error: String,
    pub refused_by: String,
    /// The cause starts with "probably" unless an experiment or the host's state showed it.
    pub cause: String,
    pub fix: String,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { error, refused_by, cause, fix } = self;
        write!(f, "{error}\n  refused by: {refused_by}\n  cause: {cause}\n  fix: {fix}")
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Refuser {
    /// The driver of the PMU with this name.
    Driver(String),
    Generic,
    Unknown,
}

struct Finding {
    cause: String,
    fix: String,
}

impl Finding {
    fn shown(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }

    fn likely(cause: impl fmt::Display, fix: impl Into<String>) -> Self {
        Self::shown(format!("probably {cause}"), fix)
    }

    fn explains(self, error: impl ToString, refuser: Refuser) -> Explanation {
        let refused_by = match refuser {
            Refuser::Driver(name) => format!("the {name} driver"),
            Refuser::Generic => "the kernel's generic checks".into(),
            Refuser::Unknown => "unknown".into(),
        };
        Explanation { error: error.to_string(), refused_by, cause: self.cause, fix: self.fix }
    }
}

/// Explains that the kernel lacks a kind of probe. `pmu` is `kprobe` or `uprobe`.
pub fn missing_probes(error: impl ToString, pmu: &str) -> Explanation {
    let cause = format!("this kernel has no {pmu}s: sysfs lists no {pmu} PMU");
    let fix =
        format!("use a tracepoint, or a kernel built with CONFIG_{}_EVENTS", pmu.to_uppercase());
    Finding::shown(cause, fix).explains(error, Refuser::Generic)
}

/// Explains why an event was refused. Close the command's other watchpoints first, or they would
/// pass for another process's.
pub fn event(error: &OpenError) -> Explanation {
    log::trace!("finding out why {} was refused", error.request.event);
    let mut error = error.clone();
    // A launched command is gone by the time its failure is printed.
    let is_gone = |tid| tid != 0 && !std::path::Path::new(&format!("/proc/{tid}")).exists();
    let stand_in = match error.request.target {
        Target::Task(tid) if error.errno != rustix::io::Errno::SRCH && is_gone(tid) => {
            Child::disposable().ok()
        }
        _ => None,
    };
    if let Some(child) = &stand_in {
        for request in error.group.iter_mut().chain([&mut *error.request]) {
            request.target = Target::Task(child.pid());
        }
    }
    // Only the leader is disabled: drivers leave a disabled member out when they size a group.
    let open = |group: &[Request]| {
        let mut group = group.to_vec();
        group[0].attr.set_disabled(1);
        perf::open_group(&group, true).map(drop).map_err(|error| error.errno)
    };
    let experiment = Experiment {
        error: &error,
        open: &open,
        reaches_kernel: perf::reaches_kernel(),
        pmus: Pmus::host(),
        policy: Policy::read(),
    };
    conclude(&experiment)
}

/// A driver's own explanations are consulted only once that driver is shown to have refused.
fn conclude(experiment: &Experiment) -> Explanation {
    let refuser = experiment.refuser();
    let finding = match &refuser {
        Refuser::Driver(name) => {
            change::leave_group(experiment).or_else(|| drivers::explain(name, experiment))
        }
        _ => generic::explain(experiment).or_else(|| change::leave_group(experiment)),
    };
    let finding = finding.or_else(|| change::smallest(experiment, &refuser)).unwrap_or_else(|| {
        Finding::shown(
            "not found: no change of scope, modifiers or sampling made it open",
            "run again with -vv to see each attempt, and look in the kernel's log",
        )
    });
    finding.explains(experiment.error, refuser)
}
