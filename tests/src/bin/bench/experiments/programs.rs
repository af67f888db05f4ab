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
    Experiment { name: "redis", runs: 7, run: redis },
    Experiment { name: "tree-walk", runs: 3, run: tree_walk },
    Experiment { name: "fork-storm", runs: 3, run: fork_storm },
];

const SYSCALL_PROBES: [Probe; 2] = [
    Probe::new("sys_enter", "%d %lx %lx %lx", "arg1, R0, R1, R2"),
    Probe::new("sys_exit", "%ld", "arg1"),
];

/// Builds some of the fixtures' C and C++ programs: always the same, however many there are.
pub fn make(machine: &Machine) -> String {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");
    let programs = "busy calls calls_lean countdown crash recursive shop variables_cpp watched";
    let targets = programs.split(' ').map(|name| format!(" {}", machine.path(name).display()));
    let out = machine.path("").components().as_path().display().to_string();
    format!("make -B -j2 -C {fixtures} OUT={out}{}", String::from_iter(targets))
}

fn compile(machine: &Machine, results: &mut Results) -> Result<()> {
    let probes = [&SCHED_PROBES[..], &SYSCALL_PROBES].concat();
    let name = "slowdown of a compile under `sched:*` and `syscalls:*`";
    slowdown(machine, results, name, &make(machine), "sched:*,syscalls:*", &probes)
}

fn redis(machine: &Machine, results: &mut Results) -> Result<()> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let requests = machine.sized(50_000);
    let script = format!(
        "redis-server --bind 127.0.0.1 --port {port} --save '' --hz 100 & server=$!
         until redis-cli -p {port} ping 2>/dev/null; do kill -0 $server || exit; done
         redis-benchmark -q -h 127.0.0.1 -p {port} -t set,get -n {requests}; status=$?
         kill $server; wait; exit $status"
    );
    fs::write(machine.path("redis.sh"), script)?;
    let name = "slowdown of Redis and its benchmark under `syscalls:*`";
    slowdown(machine, results, name, "sh redis.sh", "syscalls:*", &SYSCALL_PROBES)
}

fn tree_walk(machine: &Machine, results: &mut Results) -> Result<()> {
    const STAT_PROBE: Probe = Probe::syscall(libc::SYS_newfstatat, "%d %s", "R0, str(uptr(R1))");
    let events = "syscalls:sys_enter_openat,syscalls:sys_enter_newfstatat";
    let name = "slowdown of `du /usr` with each path traced";
    slowdown(machine, results, name, "du -s /usr", events, &[OPENAT_PROBE, STAT_PROBE])
}

fn fork_storm(machine: &Machine, results: &mut Results) -> Result<()> {
    const PROBES: [Probe; 2] = [
        Probe::new("sched_process_fork", "%d", "T1->pid"),
        Probe::new("sched_process_exit", "%d", "pid"),
    ];
    let events = "sched:sched_process_fork,sched:sched_process_exit";
    let name = "slowdown of a fork storm with each fork and exit traced";
    let program = format!("workload fork-storm {}", machine.sized(5000));
    slowdown(machine, results, name, &program, events, &PROBES)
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
    for (tool, traced) in peers::side_by_side(machine, events, probes, &program)? {
        results.add_excess(measure, tool, traced, bare, bare.fastest / 100.0);
    }
    Ok(())
}
