//! `tripline manual`, which only packaging needs.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

/// Write a manual page for each command
#[derive(clap::Args)]
#[command(hide = true, after_help = "Examples:\n  tripline manual /usr/local/share/man/man1")]
pub struct Args {
    directory: PathBuf,
}

pub fn run(Args { directory }: Args, command: clap::Command) -> Result<ExitCode> {
    clap_mangen::generate_to(command, &directory)
        .with_context(|| format!("cannot write to {}", directory.display()))?;
    Ok(ExitCode::SUCCESS)
}
