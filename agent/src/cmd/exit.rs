//! How a failure is printed, and the status that it gives.

use std::process::ExitCode;

use crate::diagnose::capture::Step;
use crate::diagnose::{self, Explanation};
use crate::resolve::probe;
use crate::{capture, launch};

/// Bad usage that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// With a launched command the low statuses are its own, so ours is 125, as in `env`.
pub fn fail(error: &anyhow::Error, launches: bool) -> ExitCode {
    match explain(error) {
        Some(explanation) => log::error!("{explanation}"),
        None => log::error!("{error:#}"),
    }
    let launch = error.chain().find_map(|cause| cause.downcast_ref::<launch::Error>());
    ExitCode::from(match launch {
        Some(error) => error.exit_code(),
        None if error.is::<Usage>() => 2,
        None if launches => 125,
        None => 1,
    })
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
        capture::Error::Map { source, .. } => (Step::CreateMap, source),
        capture::Error::Load { verifier, source, .. } => (Step::LoadProgram(verifier), source),
        capture::Error::Attach { source, .. } => (Step::Attach, source),
        capture::Error::Ring { size, source, .. } => (Step::MapRing(*size), source),
        _ => return None,
    };
    diagnose::capture::explain(error.to_string().lines().next()?, step, source)
}
