//! How a failure is printed, and the status that it gives.

use std::process::ExitCode;

use crate::{diagnose, launch};

/// Bad usage that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// With a launched command the low statuses are its own, so ours is 125, as in `env`.
pub fn fail(error: &anyhow::Error, launches: bool) -> ExitCode {
    match diagnose::explain(error.as_ref()) {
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
