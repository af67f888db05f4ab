//! `report` in each format, beside the perf command that comes nearest.

use anyhow::Result;

use super::Experiment;
use crate::machine::Machine;
use crate::peers::{PERF, PERF_RECORD, PERF_SCRIPT as SCRIPT};
use crate::results::Target::Ratio;
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[Experiment { name: "formats", runs: 3, run: formats }];

const FOLDED: &str = "perf report --stdio --no-inline --no-children -g folded,0,caller,count";

/// The name, our arguments and perf's command.
const ROWS: [(&str, &str, &str); 8] = [
    ("`report` of a walk's calls with stacks, as text", "a.tl", SCRIPT),
    ("the same as JSON", "a.tl --format json", "perf data convert --force --to-json /dev/null"),
    (
        "the same as a summary",
        "a.tl --format summary",
        "perf report --stdio -g none --no-children -s comm",
    ),
    ("the same as folded stacks", "a.tl --format folded", FOLDED),
    ("the same as a flame graph", "a.tl --format flamegraph", FOLDED),
    ("the same for Perfetto", "a.tl --format perfetto", SCRIPT),
    ("the same as `perf.data`", "a.tl --format perf-data", "perf inject -i perf.data -o -"),
    ("`report` of perf's own file of that walk, as text", "perf.data", SCRIPT),
];

fn formats(machine: &Machine, results: &mut Results) -> Result<()> {
    let capture = "-g -m 64M -e raw_syscalls:* -- du -s /usr/share /usr/include";
    machine.run(&format!("tripline record -o a.tl {capture}"))?;
    machine.run(&format!("{PERF_RECORD} {capture}"))?;
    for (name, ours, perfs) in ROWS {
        let measure = Measure { name, unit: "ms", targets: &[Ratio(0.5, &[PERF])] };
        for (tool, line) in [(TRIPLINE, format!("tripline report {ours}")), (PERF, perfs.into())] {
            let cost = machine.run(&format!("sh -c 'exec {line} >/dev/null'"))?;
            results.add(measure, tool, cost.wall / 1e6);
        }
    }
    Ok(())
}
