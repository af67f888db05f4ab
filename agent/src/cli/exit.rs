//! How a failure is printed, and the status that it gives.

use std::io;
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::diagnose::error_chain;
use crate::host::process::launch;
use crate::options::Usage;

/// A failure that was printed when it happened, while a command was still running.
#[derive(Debug, thiserror::Error)]
#[error("it failed earlier")]
struct Reported;

/// Prints a failure at once, and returns an error that only sets the status. An output whose reader
/// has had enough is no failure.
pub fn report(error: anyhow::Error) -> Result<()> {
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return Ok(());
    }
    log::error!("{}", error_chain::describe(&error));
    bail!(Reported)
}

/// With a launched command the low statuses are its own, so ours is 125, as in `env`.
pub fn fail(error: &anyhow::Error, launches: bool) -> ExitCode {
    if !error.is::<Reported>() {
        log::error!("{}", error_chain::describe(error));
    }
    let launch = error.chain().find_map(|cause| cause.downcast_ref::<launch::Error>());
    ExitCode::from(match launch {
        Some(error) => error.exit_code(),
        None if error.is::<Usage>() => 2,
        None if launches => 125,
        None => 1,
    })
}
