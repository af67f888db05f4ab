//! The time from launch to the prompt's return, when there is next to nothing to do.

use anyhow::Result;

use super::Experiment;
use crate::machine::Machine;
use crate::peers::{PERF, PERF_RECORD};
use crate::results::Target::Ratio;
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "startup", runs: 3, run: trace },
    Experiment { name: "stat", runs: 15, run: stat },
    Experiment { name: "stat-repeat", runs: 5, run: stat_repeat },
    Experiment { name: "list", runs: 5, run: list },
];

/// perf keeps its own small buffers here, with which it starts sooner.
fn trace(machine: &Machine, results: &mut Results) -> Result<()> {
    for (name, events) in [
        ("`trace -- true`, one tracepoint", "sched:sched_switch"),
        ("`trace -- true`, `sched:*`", "sched:*"),
        ("`trace -- true`, `syscalls:sys_enter_*`", "syscalls:sys_enter_*"),
    ] {
        let ours = format!("tripline trace -e {events} -- true");
        race(machine, results, name, &ours, &format!("{PERF_RECORD} -e {events} -- true"))?;
    }
    Ok(())
}

fn stat(machine: &Machine, results: &mut Results) -> Result<()> {
    race(machine, results, "`stat -- true`", "tripline stat -- true", "perf stat -- true")
}

fn stat_repeat(machine: &Machine, results: &mut Results) -> Result<()> {
    const RUNS: u32 = 500;
    let name = "time that `stat -r` adds to each run of `true`";
    let measure = Measure { name, unit: "µs", targets: &[Ratio(0.5, &[PERF])] };
    let bare = machine.run(&format!("sh -c 'for _ in $(seq {RUNS}); do /bin/true; done'"))?.wall;
    for (tool, program) in [(TRIPLINE, "tripline"), (PERF, "perf")] {
        let wall = machine.run(&format!("{program} stat -r {RUNS} -- /bin/true"))?.wall;
        results.add(measure, tool, (wall - bare) / f64::from(RUNS) / 1e3);
    }
    Ok(())
}

fn list(machine: &Machine, results: &mut Results) -> Result<()> {
    race(machine, results, "`list`", "tripline list", "perf list")
}

fn race(
    machine: &Machine,
    results: &mut Results,
    name: &'static str,
    ours: &str,
    perfs: &str,
) -> Result<()> {
    let measure = Measure { name, unit: "ms", targets: &[Ratio(0.5, &[PERF])] };
    results.add(measure, TRIPLINE, machine.run(ours)?.wall / 1e6);
    results.add(measure, PERF, machine.run(perfs)?.wall / 1e6);
    Ok(())
}
