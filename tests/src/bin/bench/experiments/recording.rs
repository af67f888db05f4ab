//! What a recording costs to make, to keep and to replay.

use std::fs;

use anyhow::{Context, Result};
use tripline_tests::Stream;
use tripline_tests::lseek::EVENT;

use super::Experiment;
use crate::machine::{Machine, OUTPUT, timed};
use crate::peers::{self, PERF, PERF_SCRIPT};
use crate::results::Target::{AtMost, Ratio};
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "record", runs: 3, run: five_million },
    Experiment { name: "record-mixed", runs: 3, run: mixed },
    Experiment { name: "record-long", runs: 1, run: fifty_million },
];

const PERF_Z: &str = "perf -z";
const CALLS: u32 = 5_000_000;

const ADDED: Measure = Measure { name: "", unit: "ns", targets: &[Ratio(0.4, &[PERF])] };
const LOST: Measure = Measure { name: "", unit: "%", targets: &[AtMost(0.0)] };
const SIZE: Measure = Measure { name: "", unit: "bytes", targets: &[Ratio(1.0, &[PERF_Z])] };
const REPORT: Measure = Measure { name: "", unit: "ns", targets: &[Ratio(0.2, &[PERF])] };
const MEMORY: Measure = Measure { name: "", unit: "MiB", targets: &[AtMost(64.0)] };

fn five_million(machine: &Machine, results: &mut Results) -> Result<()> {
    let measures = [
        Measure { name: "time that `record` adds to each of 5 million `lseek`s", ..ADDED },
        Measure { name: "lost by `record`, of 5 million", ..LOST },
        Measure { name: "recording's size for each of 5 million `lseek`s", ..SIZE },
        Measure { name: "time to `report` each of 5 million events as text", ..REPORT },
        Measure { name: "peak memory of `report`, 5 million events", ..MEMORY },
    ];
    seeks(machine, results, CALLS, measures)
}

fn fifty_million(machine: &Machine, results: &mut Results) -> Result<()> {
    let measures = [
        Measure { name: "time that `record` adds to each of 50 million `lseek`s", ..ADDED },
        Measure { name: "lost by `record`, of 50 million", ..LOST },
        Measure { name: "recording's size for each of 50 million `lseek`s", ..SIZE },
        Measure { name: "time to `report` each of 50 million events as text", ..REPORT },
        Measure { name: "peak memory of `report`, 50 million events", ..MEMORY },
    ];
    seeks(machine, results, 10 * CALLS, measures)
}

/// perf always gets 5 million: with 50 it would take two minutes and 5 GB of disk.
fn seeks(
    machine: &Machine,
    results: &mut Results,
    calls: u32,
    measures: [Measure; 5],
) -> Result<()> {
    let [added, lost, size, report, memory] = measures;
    let program = |calls| timed(&format!("workload lseek --count {calls}"));
    let (calls, perf_calls) = (machine.sized(calls), machine.sized(CALLS));
    let bare = machine.untraced(&program(perf_calls))?.fastest / f64::from(perf_calls);

    let ours = machine
        .run(&format!("tripline record --force -o a.tl -e {EVENT} -- {}", program(calls)))?;
    let (kept, calls) = (recorded(machine)?, f64::from(calls));
    results.add(added, TRIPLINE, ours.traced / calls - bare);
    results.add(lost, TRIPLINE, 100.0 * (1.0 - kept / calls));
    results.add(size, TRIPLINE, file_len(machine, "a.tl")? / kept);
    let replay = machine.run("tripline report a.tl -o /dev/null")?;
    results.add(report, TRIPLINE, replay.wall / kept);
    results.add(memory, TRIPLINE, replay.peak_mib);

    let theirs = machine.run(&peers::perf_record(&format!("-e {EVENT}"), &program(perf_calls)))?;
    let kept = perf_recorded(machine)?;
    results.add(added, PERF, theirs.traced / f64::from(perf_calls) - bare);
    results.add(lost, PERF, 100.0 * (1.0 - kept / f64::from(perf_calls)));
    let replay = machine.run(&format!("sh -c 'exec {PERF_SCRIPT} >/dev/null'"))?;
    results.add(report, PERF, replay.wall / kept);
    results.add(memory, PERF, replay.peak_mib);
    results.add(size, PERF_Z, perf_compressed_size(machine, EVENT, &program(perf_calls))?);
    Ok(())
}

fn mixed(machine: &Machine, results: &mut Results) -> Result<()> {
    const MIXED: Measure =
        Measure { name: "recording's size for each event, `sched:*` and all system calls", ..SIZE };
    let program =
        "sh -c 'workload ping-pong 50000 & workload fork-storm 2000; ls -lR /usr/share; wait'";
    machine.run(&format!("tripline record --force -o a.tl -e sched:*,syscalls:* -- {program}"))?;
    results.add(MIXED, TRIPLINE, file_len(machine, "a.tl")? / recorded(machine)?);
    results.add(MIXED, PERF_Z, perf_compressed_size(machine, "sched:*,raw_syscalls:*", program)?);
    Ok(())
}

fn file_len(machine: &Machine, name: &str) -> Result<f64> {
    Ok(fs::metadata(machine.path(name))?.len() as f64)
}

/// The events in `a.tl`. No process has the id 1 here, so all count as filtered and none print.
fn recorded(machine: &Machine) -> Result<f64> {
    machine.run("tripline report a.tl --format json -p 1")?;
    let stream = Stream::parse(&fs::read_to_string(machine.path(OUTPUT))?);
    let counts = stream.summary()["events"].as_object().into_iter().flatten();
    counts.map(|(_, counts)| counts["filtered"].as_f64().context("the summary has no count")).sum()
}

fn perf_recorded(machine: &Machine) -> Result<f64> {
    machine.run("perf report --stats")?;
    let stats = fs::read_to_string(machine.path(OUTPUT))?;
    let count = stats.split("SAMPLE events:").nth(1).and_then(|it| it.split_whitespace().next());
    Ok(count.unwrap_or_default().replace(',', "").parse()?)
}

fn perf_compressed_size(machine: &Machine, events: &str, program: &str) -> Result<f64> {
    machine.run(&peers::perf_record(&format!("-z -e {events}"), program))?;
    Ok(file_len(machine, "perf.data")? / perf_recorded(machine)?)
}
