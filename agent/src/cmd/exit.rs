//! How a failure is printed, and the status that it gives.

use std::process::ExitCode;

use crate::launch;
use crate::options::Usage;
use crate::session::refusal;

/// With a launched command the low statuses are its own, so ours is 125, as in `env`.
pub fn fail(error: &anyhow::Error, launches: bool) -> ExitCode {
    log::error!("{}", refusal::describe(error));
    let launch = error.chain().find_map(|cause| cause.downcast_ref::<launch::Error>());
    ExitCode::from(match launch {
        Some(error) => error.exit_code(),
        None if error.is::<Usage>() => 2,
        None if launches => 125,
        None => 1,
    })
}
