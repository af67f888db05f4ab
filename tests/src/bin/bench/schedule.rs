//! Runs the experiments in rounds, so that a short run or a failure costs repetitions and not rows.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::experiments::Experiment;
use crate::machine::Machine;
use crate::results::Results;

pub struct Job {
    pub experiment: Experiment,
    pub results: Results,
    pub runs: u32,
    pub failures: u32,
    machine: Machine,
    /// Of its latest run.
    took: Duration,
}

impl Job {
    pub fn new(experiment: Experiment, machine: Machine) -> Self {
        let (results, took) = (Results::default(), Duration::ZERO);
        Self { experiment, results, runs: 0, failures: 0, machine, took }
    }

    /// A run measures every tool, so that a slow spell of the machine falls on all alike.
    fn run_once(&mut self) {
        let (began, mut found) = (Instant::now(), Results::default());
        let run = AssertUnwindSafe(|| (self.experiment.run)(&self.machine, &mut found));
        let outcome = catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        self.machine.tidy();
        self.took = began.elapsed();
        match outcome {
            Ok(()) => {
                eprintln!("{}: {:.1?}", self.experiment.name, self.took);
                self.results.merge(found);
                self.runs += 1;
            }
            Err(error) => {
                eprintln!("{} failed: {error:#}", self.experiment.name);
                self.failures += 1;
            }
        }
    }
}

/// Each job runs once, and then again while it wants more runs and one fits in `time`. `progress`
/// is called after every run.
pub fn run(
    jobs: &mut [Job],
    time: Duration,
    mut progress: impl FnMut(&Job) -> Result<()>,
) -> Result<()> {
    let began = Instant::now();
    loop {
        let mut ran = false;
        for job in jobs.iter_mut() {
            let fits = began.elapsed() + job.took <= time;
            if job.runs < job.experiment.runs && job.failures < 2 && (fits || job.took.is_zero()) {
                job.run_once();
                progress(job)?;
                ran = true;
            }
        }
        if !ran {
            return Ok(());
        }
    }
}
