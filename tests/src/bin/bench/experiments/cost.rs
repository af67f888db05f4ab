//! The time that one event adds to the traced program.

use anyhow::Result;
use tripline_tests::Run;
use tripline_tests::lseek::EVENT;

use super::Experiment;
use crate::machine::{Machine, timed};
use crate::peers::{
    self, BPFTRACE, FLOOR, FTRACE, LSEEK_PROBE, OPENAT_PROBE, PERF, PERF_RECORD, Probe,
    SCHED_PROBES,
};
use crate::results::Target::{Above, Ratio};
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "overhead", runs: 5, run: overhead },
    Experiment { name: "rejected", runs: 5, run: rejected },
    Experiment { name: "openat", runs: 11, run: openat },
    Experiment { name: "ping-pong", runs: 3, run: ping_pong },
];

const CALLS: u32 = 1_000_000;

fn overhead(machine: &Machine, results: &mut Results) -> Result<()> {
    const ADDED: Measure = Measure {
        name: "time added to each `lseek`",
        unit: "ns",
        targets: &[Ratio(0.33, &[PERF]), Ratio(0.5, &[BPFTRACE]), Ratio(0.7, &[FTRACE])],
    };
    let program = timed(&format!("workload lseek --count {CALLS}"));
    let bare = machine.untraced(&program)?;
    for (tool, cost) in [
        (TRIPLINE, machine.run(&format!("tripline trace -e {EVENT} -- {program}"))?),
        (PERF, machine.run(&format!("{PERF_RECORD} -e {EVENT} -- {program}"))?),
        (BPFTRACE, machine.run(&peers::bpftrace(&[LSEEK_PROBE], &program))?),
        (FTRACE, peers::ftrace(machine, EVENT, &program)?),
        (FLOOR, machine.run(&peers::floor(&program))?),
    ] {
        results.add(ADDED, tool, (cost.traced - bare) / f64::from(CALLS));
    }
    Ok(())
}

fn rejected(machine: &Machine, results: &mut Results) -> Result<()> {
    const FILTERED: Measure = Measure {
        name: "time added to an `lseek` that a filter rejects",
        unit: "ns",
        targets: &[Above(30.0, FLOOR)],
    };
    const OUT_OF_SCOPE: Measure =
        Measure { name: "time added to an `lseek` out of scope", ..FILTERED };
    let program = timed(&format!("workload lseek --count {CALLS}"));
    let bare = machine.untraced(&program)?;
    let added = |line: &str| anyhow::Ok((machine.run(line)?.traced - bare) / f64::from(CALLS));

    let filter = format!("-e {EVENT} --filter 'fd == 7' -- {program}");
    results.add(FILTERED, TRIPLINE, added(&format!("tripline trace {filter}"))?);
    results.add(FILTERED, PERF, added(&format!("{PERF_RECORD} {filter}"))?);

    let elsewhere = format!("tripline trace --format json -e {EVENT} -- cat");
    let tracing_another = machine.command(&elsewhere)?.start().armed();
    results.add(OUT_OF_SCOPE, TRIPLINE, added(&program)?);
    tracing_another.finish().success();

    let floor = added(&peers::floor(&program))?;
    results.add(FILTERED, FLOOR, floor);
    results.add(OUT_OF_SCOPE, FLOOR, floor);
    Ok(())
}

fn openat(machine: &Machine, results: &mut Results) -> Result<()> {
    const ADDED: Measure = Measure {
        name: "time added to each `openat`, with its path",
        unit: "ns",
        targets: &[Ratio(0.5, &[PERF, BPFTRACE])],
    };
    let (events, probes) = ("syscalls:sys_enter_openat", [OPENAT_PROBE]);
    added_to_each(machine, results, ADDED, ("workload open-missing", 500_000), events, &probes)
}

fn ping_pong(machine: &Machine, results: &mut Results) -> Result<()> {
    const ADDED: Measure = Measure {
        name: "time that `sched:*` adds to a round trip through two pipes",
        unit: "ns",
        targets: &[Ratio(0.5, &[PERF, BPFTRACE])],
    };
    added_to_each(
        machine,
        results,
        ADDED,
        ("workload ping-pong", 100_000),
        "sched:*",
        &SCHED_PROBES,
    )
}

/// `program` takes the number of repetitions as its last argument.
pub fn added_to_each(
    machine: &Machine,
    results: &mut Results,
    measure: Measure,
    (program, count): (&str, u32),
    events: &str,
    probes: &[Probe],
) -> Result<()> {
    let program = timed(&format!("{program} {count}"));
    let bare = machine.untraced(&program)?;
    for (tool, line) in peers::side_by_side(events, probes, &program) {
        results.add(measure, tool, (machine.run(&line)?.traced - bare) / f64::from(count));
    }
    Ok(())
}
