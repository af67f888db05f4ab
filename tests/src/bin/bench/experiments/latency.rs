//! The time from an event to its line in a pipe.

use std::io::BufReader;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tripline_tests::lseek::{EVENT, monotonic_ns};

use super::Experiment;
use crate::lines::for_each_seek;
use crate::machine::{Machine, timed};
use crate::peers::{self, BPFTRACE, LSEEK_PROBE, PERF};
use crate::results::Target::AtMost;
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "latency", runs: 3, run: trickle },
    Experiment { name: "flood-latency", runs: 3, run: flood },
];

fn trickle(machine: &Machine, results: &mut Results) -> Result<()> {
    const LATENCY: Measure = Measure {
        name: "event to output at 50 a second, 99th percentile",
        unit: "ms",
        targets: &[AtMost(2.0)],
    };
    measure(machine, results, LATENCY, "--rate 50 --count 101", "stdbuf -oL")
}

fn flood(machine: &Machine, results: &mut Results) -> Result<()> {
    const LATENCY: Measure = Measure {
        name: "event to output in a flood, 99th percentile",
        unit: "ms",
        targets: &[AtMost(20.0)],
    };
    measure(machine, results, LATENCY, &format!("--count {}", machine.sized(1_000_000)), "")
}

fn measure(
    machine: &Machine,
    results: &mut Results,
    measure: Measure,
    pace: &str,
    buffering: &str,
) -> Result<()> {
    let program = timed(&format!("workload lseek --stamp {pace}"));
    for (tool, line) in [
        (TRIPLINE, format!("tripline trace -e {EVENT} -- {program}")),
        (PERF, peers::perf_pipe(EVENT, &program, buffering)),
        (BPFTRACE, peers::bpftrace(&[LSEEK_PROBE], &program)),
    ] {
        let mut command = machine.command(&line)?;
        let mut tracer = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let pipe = BufReader::with_capacity(1 << 16, tracer.stdout.take().context("no pipe")?);
        let mut delays = Vec::new();
        for_each_seek(pipe, |seek| delays.push(monotonic_ns() - seek.offset))?;
        ensure!(tracer.wait()?.success() && !delays.is_empty(), "{line} failed");
        delays.sort_unstable();
        results.add(measure, tool, delays[delays.len() * 99 / 100] as f64 / 1e6);
    }
    Ok(())
}
