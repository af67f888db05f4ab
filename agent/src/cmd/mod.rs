//! The command line: wires stages together and prints errors.

pub mod analysis;

pub mod completions;

pub mod exit;

pub mod list;

mod logger;

pub mod options;

pub mod output;

pub mod values;

use std::process::ExitCode;

use clap::Parser;

/// Trace what happened, in what order, and who wrote to that memory
#[derive(Parser)]
#[command(name = "tripline", version)]
struct Cli {
    #[command(flatten)]
    verbosity: logger::Verbosity,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logger::init(&cli.verbosity);
    ExitCode::SUCCESS
}
