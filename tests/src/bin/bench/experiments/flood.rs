//! Loss, disorder, CPU time and memory while a program makes events as fast as it can.

use std::fs::File;
use std::io::BufReader;

use anyhow::Result;
use tripline_tests::lseek::EVENT;

use super::Experiment;
use crate::lines::for_each_seek;
use crate::machine::{Cost, Machine, OUTPUT, timed};
use crate::peers::{self, BPFTRACE, LSEEK_PROBE, PERF, PERF_SCRIPT};
use crate::results::Target::{AtMost, Ratio};
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "flood", runs: 3, run: one_thread },
    Experiment { name: "flood-two", runs: 3, run: two_threads },
    Experiment { name: "long-flood", runs: 1, run: long },
];

const CALLS: u32 = 2_000_000;

const NONE: Measure = Measure { name: "", unit: "%", targets: &[AtMost(0.0)] };
const MEMORY: Measure =
    Measure { name: "peak memory, two threads flooding", unit: "MiB", targets: &[AtMost(64.0)] };

struct Flood {
    cost: Cost,
    printed: f64,
    lost_percent: f64,
    misordered_percent: f64,
}

/// Floods with `threads`, under each tool in turn: Tripline's text, its JSON, and the peers.
fn floods(machine: &Machine, threads: u32) -> Result<[Flood; 4]> {
    let calls = machine.sized(CALLS);
    let program = timed(&format!("workload lseek --threads {threads} --count {calls}"));
    // perf loses least when it formats nothing until the flood is over.
    let perf = || -> Result<Cost> {
        let record = machine.run(&peers::perf_record(&format!("-e {EVENT}"), &program))?;
        Ok(Cost { cpu: record.cpu + machine.run(&format!("{PERF_SCRIPT} --ns"))?.cpu, ..record })
    };
    let flood = |cost: Cost| -> Result<Flood> {
        let (mut printed, mut misordered, mut latest) = (0.0, 0.0, 0);
        for_each_seek(BufReader::new(File::open(machine.path(OUTPUT))?), |seek| {
            printed += 1.0;
            misordered += f64::from(seek.time < latest);
            latest = latest.max(seek.time);
        })?;
        let lost_percent = 100.0 * (1.0 - printed / f64::from(calls * threads));
        Ok(Flood { cost, printed, lost_percent, misordered_percent: 100.0 * misordered / printed })
    };
    Ok([
        flood(machine.run(&format!("tripline trace -e {EVENT} -- {program}"))?)?,
        flood(machine.run(&format!("tripline trace --format json -e {EVENT} -- {program}"))?)?,
        flood(perf()?)?,
        flood(machine.run(&peers::bpftrace(&[LSEEK_PROBE], &program))?)?,
    ])
}

/// Adds one figure of each flood to a measure for text and to another for JSON.
fn add(results: &mut Results, measures: [Measure; 2], floods: &[Flood; 4], of: fn(&Flood) -> f64) {
    let [text, json, perf, bpftrace] = floods.each_ref().map(of);
    for (measure, ours) in measures.into_iter().zip([text, json]) {
        for (tool, value) in [(TRIPLINE, ours), (PERF, perf), (BPFTRACE, bpftrace)] {
            results.add(measure, tool, value);
        }
    }
}

fn one_thread(machine: &Machine, results: &mut Results) -> Result<()> {
    const LOST: [Measure; 2] = [
        Measure { name: "lost, one thread flooding, text to a file", ..NONE },
        Measure { name: "lost, one thread flooding, JSON to a file", ..NONE },
    ];
    const WRITING: Measure = Measure {
        name: "tracer's CPU time for each event, text to a file",
        unit: "ns",
        targets: &[Ratio(0.5, &[PERF, BPFTRACE])],
    };
    const WRITING_JSON: Measure =
        Measure { name: "tracer's CPU time for each event, JSON to a file", ..WRITING };
    const FORMATTING: Measure = Measure {
        name: "tracer's CPU time for each event, text to /dev/null",
        unit: "ns",
        targets: &[AtMost(150.0)],
    };
    const FORMATTING_JSON: Measure =
        Measure { name: "tracer's CPU time for each event, JSON to /dev/null", ..FORMATTING };

    let floods = floods(machine, 1)?;
    add(results, LOST, &floods, |flood| flood.lost_percent);
    add(results, [WRITING, WRITING_JSON], &floods, |flood| flood.cost.cpu / flood.printed);
    for (measure, format) in [(FORMATTING, "text"), (FORMATTING_JSON, "json")] {
        let cost = discarding(machine, format, 1, CALLS)?;
        results.add(measure, TRIPLINE, cost.cpu / f64::from(machine.sized(CALLS)));
    }
    Ok(())
}

fn two_threads(machine: &Machine, results: &mut Results) -> Result<()> {
    const LOST: [Measure; 2] = [
        Measure { name: "lost, two threads flooding, text to a file", ..NONE },
        Measure { name: "lost, two threads flooding, JSON to a file", ..NONE },
    ];
    const MISORDERED: Measure = Measure { name: "out of order, two threads flooding", ..NONE };
    let floods = floods(machine, 2)?;
    add(results, LOST, &floods, |flood| flood.lost_percent);
    let [text, json, perf, bpftrace] = &floods;
    for (tool, floods) in [(TRIPLINE, &[text, json][..]), (PERF, &[perf]), (BPFTRACE, &[bpftrace])]
    {
        let worst = |of: fn(&Flood) -> f64| floods.iter().map(|it| of(it)).fold(0.0, f64::max);
        results.add(MISORDERED, tool, worst(|flood| flood.misordered_percent));
        results.add(MEMORY, tool, worst(|flood| flood.cost.peak_mib));
    }
    Ok(())
}

fn long(machine: &Machine, results: &mut Results) -> Result<()> {
    const LONG: Measure = Measure { name: "peak memory, flooding ten times as long", ..MEMORY };
    results.add(LONG, TRIPLINE, discarding(machine, "json", 2, 10 * CALLS)?.peak_mib);
    Ok(())
}

fn discarding(machine: &Machine, format: &str, threads: u32, calls: u32) -> Result<Cost> {
    let calls = machine.sized(calls);
    let program = timed(&format!("workload lseek --threads {threads} --count {calls}"));
    machine.run(&format!("tripline trace --format {format} -o /dev/null -e {EVENT} -- {program}"))
}
