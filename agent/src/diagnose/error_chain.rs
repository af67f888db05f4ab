//! Hands the kernel's refusals to `diagnose`.

use super::Explanation;
use super::capture::FailedStep;
use crate::host::kernel::features;
use crate::plan::resolve::probe;
use crate::{capture, diagnose};

/// A refusal by the kernel with its cause and its fix, or any other error.
pub fn describe(error: &anyhow::Error) -> String {
    explain(error).map_or_else(|| format!("{error:#}"), |it| it.to_string())
}

/// Finds the kernel's refusal among an error's causes, and explains it.
pub fn explain(error: &anyhow::Error) -> Option<Explanation> {
    error.chain().find_map(|cause| match (cause.downcast_ref(), cause.downcast_ref()) {
        (Some(probe::Error::Unsupported(pmu)), _) => Some(diagnose::missing_probes(error, pmu)),
        (_, Some(error)) => explain_capture(error),
        _ => cause.downcast_ref().map(diagnose::event),
    })
}

fn explain_capture(error: &capture::Error) -> Option<Explanation> {
    let (step, source) = match error {
        &capture::Error::Features(features::Error::Refused(errno)) => {
            let what = "cannot load an eBPF program";
            return diagnose::capture::explain(what, FailedStep::LoadProgram(""), &errno.into());
        }
        capture::Error::Map { source, .. } => (FailedStep::CreateMap, source),
        capture::Error::Load { verifier, source, .. } => {
            (FailedStep::LoadProgram(verifier), source)
        }
        capture::Error::Attach { source, .. } => (FailedStep::Attach, source),
        capture::Error::Ring { size, source, .. } => (FailedStep::MapRing(*size), source),
        _ => return None,
    };
    diagnose::capture::explain(error.to_string().lines().next()?, step, source)
}
