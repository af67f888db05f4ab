//! Tripline beside its peers, measured in one run. `scripts/bench` builds and starts it.

mod experiments;
mod lines;
mod machine;
mod page;
mod peers;
mod plot;
mod results;
mod schedule;
mod table;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::machine::Machine;
use crate::page::Page;
use crate::schedule::Job;

const EXAMPLES: &str = "Examples:
  scripts/bench                   everything
  scripts/bench --list
  scripts/bench overhead latency  two experiments
  scripts/bench --write docs      everything, into docs/performance.md and its plot
  scripts/bench --write docs --keep redis   one again, beside the last run's others";

/// Measure Tripline beside the perf, bpftrace and gdb on PATH, and ftrace
#[derive(Parser)]
#[command(name = "scripts/bench", after_help = EXAMPLES)]
struct Cli {
    /// Run only these experiments
    names: Vec<String>,
    /// Name the experiments
    #[arg(long)]
    list: bool,
    /// How often to repeat each experiment, instead of its own number
    #[arg(long)]
    runs: Option<u32>,
    /// Start no repetition that would end later than this. Every experiment runs once
    #[arg(long, default_value_t = 60)]
    minutes: u64,
    /// Keep the last run's rows of the other experiments
    #[arg(long)]
    keep: bool,
    /// Divide the workloads by N, only to see that the experiments work
    #[arg(long, value_name = "N", default_value = "1", conflicts_with_all = ["write", "keep"])]
    shrink: NonZeroU32,
    /// Replace the table in DIR/performance.md, and DIR/performance.svg
    #[arg(long, value_name = "DIR")]
    write: Option<PathBuf>,
    /// Print each command and what it cost
    #[arg(short, long)]
    verbose: bool,
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    let mut chosen = experiments::ALL.concat();
    if cli.list {
        chosen.iter().for_each(|experiment| println!("{}", experiment.name));
        return Ok(());
    }
    for name in &cli.names {
        ensure!(chosen.iter().any(|known| known.name == name), "no experiment {name}; see --list");
    }
    chosen.retain(|known| cli.names.is_empty() || cli.names.iter().any(|name| name == known.name));

    // So that each `tripline-close` becomes a child to wait for.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let machine = || Machine::new(cli.verbose, cli.shrink.get());
    let setting = machine()?.describe()?;
    let mut page = if cli.keep { Page::of_last_run()? } else { Page::default() };
    let mut jobs = Vec::new();
    for mut experiment in chosen {
        experiment.runs = cli.runs.unwrap_or(experiment.runs);
        jobs.push(Job::new(experiment, machine()?));
    }
    schedule::run(&mut jobs, Duration::from_secs(60 * cli.minutes), |job| {
        if job.runs > 0 {
            page.set(job.experiment.name, &job.results)?;
        }
        cli.write.as_ref().map_or(Ok(()), |directory| page.write(directory, &setting))
    })?;

    print!("{setting}\n\n{}", page.table());
    let failed =
        Vec::from_iter(jobs.iter().filter(|it| it.failures > 0).map(|it| it.experiment.name));
    ensure!(failed.is_empty(), "runs of these failed: {}", failed.join(" "));
    Ok(())
}
