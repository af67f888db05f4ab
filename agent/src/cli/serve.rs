//! `tripline serve`: captures from a configuration file, as a service.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::output;
use crate::service;

const EXAMPLES: &str = "\
Signals:
  HUP reloads the file, USR1 saves every flight recorder, and TERM drains and stops.

Examples:
  tripline serve --check
  tripline serve --config ./tripline.toml
  curl localhost:9474/metrics";

/// Run the captures of a configuration file as a service, with metrics, files and OTLP
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The configuration, in TOML
    #[arg(long, value_name = "FILE", default_value = "/etc/tripline/tripline.toml")]
    config: PathBuf,
    /// Only find out whether the file is valid and this host can run each capture
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.check {
        let mut report = String::new();
        let result = service::check(&args.config, |line| report += &(line + "\n"));
        return output::print(report.as_bytes()).and_then(|status| result.map(|()| status));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(service::serve(&args.config)).map(|()| ExitCode::SUCCESS)
}
