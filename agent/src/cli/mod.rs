//! The command line: wires stages together and prints errors.

mod capturing;
mod completions;
mod doctor;
mod exit;
mod list;
mod logger;
mod manual;
mod output;
mod output_file;
mod record;
mod report;
mod serve;
mod stat;
mod trace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::host::process::launch::Inherited;

const EXAMPLES: &str = "\
Examples:
  tripline doctor
  tripline list 'sched:*' --fields
  tripline trace --span 'syscalls:*' -- ls
  tripline trace -p 4211 -e mem:config.limit:w -g";

/// Trace what happened, in what order, and who wrote to that memory
#[derive(Parser)]
#[command(name = "tripline", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    verbosity: logger::Verbosity,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum Command {
    Trace(trace::Args),
    Record(record::Args),
    Report(report::Args),
    Stat(stat::Args),
    Serve(serve::Args),
    List(list::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    Manual(manual::Args),
}

pub fn main() -> ExitCode {
    let inherited = Inherited::take();
    let cli = Cli::parse();
    logger::init(&cli.verbosity);
    // Each arm also says whether it launches a command, which decides the status of a failure.
    let (launches, result) = match cli.command {
        Command::Trace(args) => (args.capture.scope.launches(), trace::run(args, &inherited)),
        Command::Stat(args) => (args.scope.launches(), stat::run(args, &inherited)),
        Command::Record(args) => (args.capture.scope.launches(), record::run(args, &inherited)),
        Command::Report(args) => (false, report::run(args)),
        Command::Serve(args) => (false, serve::run(args)),
        Command::Manual(args) => (false, manual::run(args, Cli::command())),
        Command::List(args) => (false, list::run(args)),
        Command::Doctor(args) => (false, doctor::run(args, &inherited)),
        Command::Completions(args) => (false, completions::run(args, Cli::command())),
    };
    result.unwrap_or_else(|error| exit::fail(&error, launches))
}
