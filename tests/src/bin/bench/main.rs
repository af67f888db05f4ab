//! Tripline beside its peers, measured in one run. `scripts/bench` builds and starts it.

mod experiments;
mod lines;
mod machine;
mod peers;
mod plot;
mod results;
mod table;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::machine::Machine;
use crate::results::Results;

const EXAMPLES: &str = "Examples:
  scripts/bench                   everything
  scripts/bench --list
  scripts/bench overhead latency  two experiments
  scripts/bench --write docs      everything, into docs/performance.md and its plot";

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

    let setting = Machine::new(false)?.describe()?;
    let mut results = Results::default();
    for experiment in chosen {
        let (machine, began) = (Machine::new(cli.verbose)?, Instant::now());
        // Each run measures every tool, so that a slow spell of the machine falls on all alike.
        for _ in 0..cli.runs.unwrap_or(experiment.runs) {
            (experiment.run)(&machine, &mut results).context(experiment.name)?;
        }
        eprintln!("{}: {:.0?}", experiment.name, began.elapsed());
    }

    let table = format!("{setting}\n\n{}", table::markdown(&results));
    print!("{table}");
    if let Some(directory) = cli.write {
        let page = directory.join("performance.md");
        fs::write(&page, table::replace_in(&fs::read_to_string(&page)?, &table)?)?;
        fs::write(directory.join("performance.svg"), plot::svg(&results))?;
    }
    Ok(())
}
