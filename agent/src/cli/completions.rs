//! `tripline completions`: a shell's completion script.

use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  source <(tripline completions bash)
  tripline completions zsh > ~/.zfunc/_tripline
  tripline completions fish > ~/.config/fish/completions/tripline.fish";

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: Args, mut command: clap::Command) -> Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "tripline", &mut script);
    super::output::print(&script)
}
