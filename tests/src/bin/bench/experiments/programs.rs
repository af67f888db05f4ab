//! How much real programs slow down, none of which Tripline was tuned on.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};

use anyhow::Result;

use super::Experiment;
use crate::machine::{Machine, timed};
use crate::peers::{self, BPFTRACE, OPENAT_PROBE, PERF, Probe, SCHED_PROBES};
use crate::results::Target::Ratio;
use crate::results::{Measure, Results};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "compile", runs: 5, run: compile },
    Experiment { name: "redis", runs: 11, run: redis },
    Experiment { name: "tree-walk", runs: 3, run: tree_walk },
    Experiment { name: "fork-storm", runs: 3, run: fork_storm },
];

const SYSCALL_PROBES: [Probe; 2] = [
    (
        "tracepoint:raw_syscalls:sys_enter",
        "%d %lx %lx %lx",
        "args.id, args.args[0], args.args[1], args.args[2]",
    ),
    ("tracepoint:raw_syscalls:sys_exit", "%d %ld", "args.id, args.ret"),
];

/// Builds the fixtures' C and C++ programs.
pub fn make(machine: &Machine) -> String {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");
    format!("make -B -j2 -C {fixtures} OUT={} RUSTC=true", machine.path("").display())
}

fn compile(machine: &Machine, results: &mut Results) -> Result<()> {
    let probes = [&SCHED_PROBES[..], &SYSCALL_PROBES].concat();
    let name = "slowdown of a compile under `sched:*` and `syscalls:*`";
    slowdown(machine, results, name, &make(machine), "sched:*,syscalls:*", &probes)
}

fn redis(machine: &Machine, results: &mut Results) -> Result<()> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let script = format!(
        "redis-server --bind 127.0.0.1 --port {port} --save '' --hz 100 & server=$!
         until redis-cli -p {port} ping 2>/dev/null; do kill -0 $server || exit; done
         redis-benchmark -q -h 127.0.0.1 -p {port} -t set,get -n 50000; status=$?
         kill $server; wait; exit $status"
    );
    fs::write(machine.path("redis.sh"), script)?;
    let name = "slowdown of Redis and its benchmark under `syscalls:*`";
    slowdown(machine, results, name, "sh redis.sh", "syscalls:*", &SYSCALL_PROBES)
}

fn tree_walk(machine: &Machine, results: &mut Results) -> Result<()> {
    const STAT_PROBE: Probe =
        ("tracepoint:syscalls:sys_enter_newfstatat", "%d %s", "args.dfd, str(args.filename)");
    let events = "syscalls:sys_enter_openat,syscalls:sys_enter_newfstatat";
    let name = "slowdown of `du /usr` with each path traced";
    slowdown(machine, results, name, "du -s /usr", events, &[OPENAT_PROBE, STAT_PROBE])
}

fn fork_storm(machine: &Machine, results: &mut Results) -> Result<()> {
    const PROBES: [Probe; 2] = [
        ("tracepoint:sched:sched_process_fork", "%d %d", "args.parent_pid, args.child_pid"),
        ("tracepoint:sched:sched_process_exit", "%s %d", "args.comm, args.pid"),
    ];
    let events = "sched:sched_process_fork,sched:sched_process_exit";
    let name = "slowdown of a fork storm with each fork and exit traced";
    slowdown(machine, results, name, "workload fork-storm 5000", events, &PROBES)
}

fn slowdown(
    machine: &Machine,
    results: &mut Results,
    name: &'static str,
    program: &str,
    events: &str,
    probes: &[Probe],
) -> Result<()> {
    let measure = Measure { name, unit: "%", targets: &[Ratio(0.5, &[PERF, BPFTRACE])] };
    let program = timed(program);
    let bare = machine.untraced(&program)?;
    for (tool, line) in peers::side_by_side(events, probes, &program) {
        results.add(measure, tool, 100.0 * (machine.run(&line)?.traced / bare - 1.0));
    }
    Ok(())
}
