//! The time that one event adds to the traced program.

use std::fs;

use anyhow::Result;
use tripline_tests::Run;
use tripline_tests::lseek::EVENT;

use super::Experiment;
use crate::machine::{Machine, OUTPUT, timed};
use crate::peers::{
    self, BPFTRACE, FLOOR, FTRACE, LSEEK_PROBE, OPENAT_PROBE, PERF, Probe, SCHED_PROBES,
};
use crate::results::Target::{Above, Ratio};
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "overhead", runs: 5, run: overhead },
    Experiment { name: "rejected", runs: 5, run: rejected },
    Experiment { name: "openat", runs: 7, run: openat },
    Experiment { name: "ping-pong", runs: 3, run: ping_pong },
];

const CALLS: u32 = 1_000_000;

fn overhead(machine: &Machine, results: &mut Results) -> Result<()> {
    const ADDED: Measure = Measure {
        name: "time added to each `lseek`",
        unit: "ns",
        targets: &[Ratio(0.33, &[PERF]), Ratio(0.5, &[BPFTRACE]), Ratio(0.7, &[FTRACE])],
    };
    const THROUGH_PERF: Measure = Measure {
        name: "the same, attached through perf as on a 7.x kernel that preempts",
        targets: &[Ratio(0.33, &[PERF]), Ratio(0.5, &[BPFTRACE])],
        ..ADDED
    };
    let calls = machine.sized(CALLS);
    let program = timed(&format!("workload lseek --count {calls}"));
    let bare = machine.untraced(&program)?;
    let costs = [
        (TRIPLINE, machine.run(&format!("tripline trace -e {EVENT} -- {program}"))?.traced),
        (PERF, machine.run(&peers::perf_record(&format!("-e {EVENT}"), &program))?.traced),
        (BPFTRACE, machine.run(&peers::bpftrace(&[LSEEK_PROBE], &program))?.traced),
        (FTRACE, peers::ftrace(machine, EVENT, &program)?.traced),
        (FLOOR, machine.run(&peers::floor(&program))?.traced),
    ];
    for (tool, traced) in costs {
        results.add_excess(ADDED, tool, traced, bare, calls.into());
    }
    if let Some(ours) = through_perf(machine, &program)? {
        for (tool, traced) in [(TRIPLINE, ours), costs[1], costs[2]] {
            results.add_excess(THROUGH_PERF, tool, traced, bare, calls.into());
        }
    }
    Ok(())
}

/// The path of a kernel that preempts. `None` if Tripline used the raw tracepoint all the same.
fn through_perf(machine: &Machine, program: &str) -> Result<Option<f64>> {
    let mut waiting = machine.waiting(program);
    let _ = fs::remove_file(machine.path(OUTPUT));
    let trace = format!("tripline trace -v -e {EVENT} -o {OUTPUT} -p {}", waiting.pid());
    let mut agent = machine.command(&format!("env TRIPLINE_WITHOUT=raw-syscalls {trace}"))?.start();
    agent.wait_for_stderr("armed");
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", agent.pid()))?.flatten();
    let is_raw = (descriptors.filter_map(|it| fs::read_to_string(it.path()).ok()))
        .any(|info| info.contains("tp_name:\tsys_enter"));
    let traced = waiting.run()?;
    agent.interrupt().success();
    Ok((!is_raw).then_some(traced))
}

fn rejected(machine: &Machine, results: &mut Results) -> Result<()> {
    const FILTERED: Measure = Measure {
        name: "time added to an `lseek` that a filter rejects",
        unit: "ns",
        targets: &[Above(30.0, FLOOR)],
    };
    const OUT_OF_SCOPE: Measure =
        Measure { name: "time added to an `lseek` out of scope", ..FILTERED };
    let calls = machine.sized(CALLS);
    let program = timed(&format!("workload lseek --count {calls}"));
    let bare = machine.untraced(&program)?;
    let mut add =
        |measure, tool, traced| results.add_excess(measure, tool, traced, bare, calls.into());

    let filter = format!("-e {EVENT} --filter 'fd == 7'");
    add(FILTERED, TRIPLINE, machine.run(&format!("tripline trace {filter} -- {program}"))?.traced);
    add(FILTERED, PERF, machine.run(&peers::perf_record(&filter, &program))?.traced);

    let elsewhere = format!("tripline trace --format json -e {EVENT} -- cat");
    let tracing_another = machine.command(&elsewhere)?.start().armed();
    add(OUT_OF_SCOPE, TRIPLINE, machine.run(&program)?.traced);
    tracing_another.finish().success();

    let floor = machine.run(&peers::floor(&program))?.traced;
    add(FILTERED, FLOOR, floor);
    add(OUT_OF_SCOPE, FLOOR, floor);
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
    let count = machine.sized(count);
    let program = timed(&format!("{program} {count}"));
    let bare = machine.untraced(&program)?;
    for (tool, traced) in peers::side_by_side(machine, events, probes, &program)? {
        results.add_excess(measure, tool, traced, bare, count.into());
    }
    Ok(())
}
