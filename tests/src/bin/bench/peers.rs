//! The peers' command lines. Each traces only the program that it is given.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::machine::{Cost, Machine, traced_group};
use crate::results::TRIPLINE;

pub const PERF: &str = "perf";
pub const BPFTRACE: &str = "bpftrace";
pub const FTRACE: &str = "ftrace";
pub const FLOOR: &str = "an empty program";

/// `perf record` without the work on build ids and BPF programs that slows its start and end.
pub const PERF_RECORD: &str = "perf record -q -B -N --no-bpf-event";

/// A bpftrace probe, and the format and arguments with which to print its fields.
pub type Probe = (&'static str, &'static str, &'static str);

pub const LSEEK_PROBE: Probe = (
    "tracepoint:syscalls:sys_enter_lseek",
    "fd=%d offset=%lld whence=%d",
    "args.fd, args.offset, args.whence",
);

/// The scheduler's events that fire often, as bpftrace must spell them out.
pub const SCHED_PROBES: [Probe; 4] = [
    (
        "tracepoint:sched:sched_switch",
        "%s %d %d %s %d",
        "args.prev_comm, args.prev_pid, args.prev_state, args.next_comm, args.next_pid",
    ),
    ("tracepoint:sched:sched_waking", "%s %d %d", "args.comm, args.pid, args.target_cpu"),
    ("tracepoint:sched:sched_wakeup", "%s %d %d", "args.comm, args.pid, args.target_cpu"),
    ("tracepoint:sched:sched_stat_runtime", "%d %llu", "args.pid, args.runtime"),
];

pub const OPENAT_PROBE: Probe = (
    "tracepoint:syscalls:sys_enter_openat",
    "%d %s %x",
    "args.dfd, str(args.filename), args.flags",
);

/// The way to follow events live with perf. `buffering` is empty, or a `stdbuf` command.
pub fn perf_pipe(events: &str, program: &str, buffering: &str) -> String {
    let promptly = if buffering.is_empty() { "" } else { "--no-buffering" };
    // Without `-i -`, perf 7.3 crashes on a pipe.
    format!(
        "sh -c '{PERF_RECORD} {promptly} -e {events} -o - -- {program} | {buffering} perf script -i - --ns'"
    )
}

/// Prints the time, the task and the fields at each probe that a [`timed`](crate::machine::timed)
/// program hits.
pub fn bpftrace(probes: &[Probe], program: &str) -> String {
    let group = traced_group();
    let clause = |(probe, format, arguments): &Probe| {
        format!(
            r#"{probe} /gid == {group}/ {{ printf("%llu %s %d %d {format}\n", nsecs, comm, tid, cpu, {arguments}); }}"#
        )
    };
    let script: Vec<_> = probes.iter().map(clause).collect();
    format!("bpftrace -q -e '{}' -c '{program}'", script.join(" "))
}

/// Tripline, perf and bpftrace, each tracing `events`, which bpftrace knows as `probes`.
pub fn side_by_side(events: &str, probes: &[Probe], program: &str) -> [(&'static str, String); 3] {
    // perf has one event for all system calls, and takes many seconds to close one for each.
    let for_perf = events.replace("syscalls:*", "raw_syscalls:*");
    [
        (TRIPLINE, format!("tripline trace -e {events} -- {program}")),
        (PERF, format!("{PERF_RECORD} -e {for_perf} -- {program}")),
        (BPFTRACE, bpftrace(probes, program)),
    ]
}

/// The least that any eBPF tracer of system calls can cost.
pub fn floor(program: &str) -> String {
    format!("bpftrace -q -e 'rawtracepoint:sys_enter {{}}' -c '{program}'")
}

/// Runs a program while a private ftrace instance records its `events`, and nobody reads them.
pub fn ftrace(machine: &Machine, events: &str, program: &str) -> Result<Cost> {
    let instance = Instance(format!("/sys/kernel/tracing/instances/{}", traced_group()).into());
    fs::create_dir(&instance.0).context("cannot make an ftrace instance")?;
    fs::write(instance.0.join("options/event-fork"), "1")?;
    let at = instance.0.display();
    machine.run(&format!(
        r#"sh -ec 'echo $$ >{at}/set_event_pid; echo "{events}" >{at}/set_event; exec {program}'"#
    ))
}

struct Instance(PathBuf);

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
