//! Runs a shell line, or end-to-end tests, in a guest. `scripts/guest` builds and starts it.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use tripline_tests::guest::{Arch, Guest, Kernel, Programs, TEST_MARK};

const EXAMPLES: &str = "Examples:
  scripts/guest 5.10 sh 'tripline trace -e sched:sched_switch -- workload lseek'
  scripts/guest 7.3 --perf sh 'perf stat -e sched:sched_switch workload lseek --hop'
  scripts/guest arm64 test
  scripts/guest 6.1 test order:: --nocapture";

/// Run a shell line or the end-to-end tests in a QEMU guest
#[derive(Parser)]
#[command(name = "scripts/guest", after_help = EXAMPLES)]
struct Cli {
    /// 5.10, 6.1, 6.12, 7.3, rt or arm64
    kernel: Kernel,
    #[arg(long, default_value_t = 4)]
    cpus: u32,
    /// More arguments for the kernel
    #[arg(long, default_value = "")]
    append: String,
    /// Put perf in the guest (tests always have it on x86-64)
    #[arg(long)]
    perf: bool,
    /// Copy a file or directory to the same path in the guest
    #[arg(long)]
    file: Vec<PathBuf>,
    #[command(subcommand)]
    job: Job,
}

#[derive(Subcommand)]
enum Job {
    /// Run a shell line, with tripline, workload and busybox on PATH
    Sh { line: String },
    /// Run the end-to-end tests. One that boots a guest of its own runs only if named in full
    Test {
        /// Filters and options for the test binary
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> Result<ExitCode> {
    let cli = Cli::parse();
    let arch = cli.kernel.arch();
    let mut guest = Guest::new(cli.kernel).cpus(cli.cpus).boot_arguments(&cli.append);
    if cli.perf || matches!((&cli.job, arch), (Job::Test { .. }, Arch::Amd64)) {
        guest = guest.with_perf();
    }
    let guest = cli.file.into_iter().fold(guest, Guest::with_file);
    let script = match cli.job {
        Job::Sh { line } => line,
        Job::Test { arguments } => {
            let arguments = shlex::try_join(arguments.iter().map(String::as_str))?;
            let own_guests =
                if arguments.contains(TEST_MARK) { "" } else { &format!("--skip {TEST_MARK}") };
            format!("e2e --skip on_host {own_guests} {arguments}")
        }
    };
    let outcome = guest.run(&Programs::build(arch)?, &script, |line| println!("{line}"))?;
    Ok(outcome.status.context("the guest crashed")?.into())
}
