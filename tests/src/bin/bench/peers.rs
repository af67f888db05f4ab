//! The peers' command lines, as an expert would run them: with Tripline's buffers and priority, and
//! by their fastest way. Each traces only the program that it is given.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::machine::{Cost, Machine, OUTPUT, traced_group};
use crate::results::TRIPLINE;

pub const PERF: &str = "perf";
pub const BPFTRACE: &str = "bpftrace";
pub const FTRACE: &str = "ftrace";
pub const FLOOR: &str = "an empty program";

/// `perf record` without the work on build ids and BPF programs that slows its start and end.
pub const PERF_RECORD: &str = "perf record -q -B -N --no-bpf-event";
pub const PERF_SCRIPT: &str = "perf script --no-inline";

/// Tripline's threads run at this priority, and its command at the one that it was given.
const RAISED: &str = "nice -n -19";
const LOWERED: &str = "nice -n 19";

/// Tripline's default for each CPU, in bytes, and the number of CPUs.
fn rings() -> (usize, usize) {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from).next_power_of_two();
    (((64 << 20) / cpus).clamp(512 << 10, 8 << 20), cpus)
}

/// Where bpftrace attaches, and the format and arguments with which it prints the fields. All are
/// raw tracepoints, which spare the kernel from filling in an entry.
#[derive(Clone, Copy)]
pub struct Probe {
    tracepoint: &'static str,
    syscall: Option<i64>,
    format: &'static str,
    /// `R0` to `R2` are a system call's arguments, and `T0` to `T2` arguments that are tasks.
    arguments: &'static str,
}

impl Probe {
    pub const fn new(
        tracepoint: &'static str,
        format: &'static str,
        arguments: &'static str,
    ) -> Self {
        Self { tracepoint, syscall: None, format, arguments }
    }

    pub const fn syscall(number: i64, format: &'static str, arguments: &'static str) -> Self {
        Self { syscall: Some(number), ..Self::new("sys_enter", format, arguments) }
    }

    /// The probe, for a [`timed`](crate::machine::timed) program.
    pub fn head(&self) -> String {
        let call = self.syscall.map(|number| format!("arg1 == {number} && ")).unwrap_or_default();
        format!("rawtracepoint:{} /{call}gid == {}/", self.tracepoint, traced_group())
    }

    /// Prints the time, the task and the fields.
    fn clause(&self) -> String {
        let registers = match cfg!(target_arch = "x86_64") {
            true => ["di", "si", "dx"],
            false => ["regs[0]", "regs[1]", "regs[2]"],
        };
        let mut arguments = self.arguments.to_owned();
        for (n, register) in registers.iter().enumerate() {
            arguments = arguments
                .replace(&format!("R{n}"), &format!("((struct pt_regs *)arg0)->{register}"))
                .replace(&format!("T{n}"), &format!("((struct task_struct *)arg{n})"));
        }
        let (head, format) = (self.head(), self.format);
        format!(
            r#"{head} {{ printf("%llu %s %d %d {format}\n", nsecs, comm, tid, cpu, {arguments}); }}"#
        )
    }
}

pub const LSEEK_PROBE: Probe =
    Probe::syscall(libc::SYS_lseek, "fd=%d offset=%lld whence=%d", "R0, R1, R2");
pub const OPENAT_PROBE: Probe =
    Probe::syscall(libc::SYS_openat, "%d %s %x", "R0, str(uptr(R1)), R2");

/// The scheduler's events that fire often, as bpftrace must spell them out.
pub const SCHED_PROBES: [Probe; 4] = [
    Probe::new("sched_switch", "%d %s %d", "arg3, T2->comm, T2->pid"),
    Probe::new("sched_waking", "%s %d", "T0->comm, T0->pid"),
    Probe::new("sched_wakeup", "%s %d", "T0->comm, T0->pid"),
    Probe::new("sched_stat_runtime", "%d %llu", "T0->pid, arg1"),
];

/// Records into `perf.data`, unless `options` say otherwise.
pub fn perf_record(options: &str, program: &str) -> String {
    format!("{RAISED} {PERF_RECORD} -m {}K {options} -- {LOWERED} {program}", rings().0 >> 10)
}

/// The way to follow events live with perf. `buffering` is empty, or a `stdbuf` command.
pub fn perf_pipe(events: &str, program: &str, buffering: &str) -> String {
    let promptly = if buffering.is_empty() { "" } else { "--no-buffering" };
    let record = perf_record(&format!("{promptly} -e {events} -o -"), program);
    // Without `-i -`, perf 7.3 crashes on a pipe.
    format!("sh -c '{record} | {RAISED} {buffering} {PERF_SCRIPT} -i - --ns'")
}

/// All CPUs share bpftrace's one ring. It copies a string's whole buffer, so that is kept short.
pub fn bpftrace_script(script: &str, program: &str) -> String {
    let (size, cpus) = rings();
    let pages = size * cpus / rustix::param::page_size();
    format!(
        "env BPFTRACE_PERF_RB_PAGES={pages} BPFTRACE_MAX_STRLEN=64 \
         {RAISED} bpftrace -q -e '{script}' -c '/usr/bin/{LOWERED} {program}'"
    )
}

pub fn bpftrace(probes: &[Probe], program: &str) -> String {
    bpftrace_script(&Vec::from_iter(probes.iter().map(Probe::clause)).join(" "), program)
}

/// How long a [`timed`](crate::machine::timed) program takes under each of Tripline, perf and
/// bpftrace, tracing `events`, which bpftrace knows as `probes`.
pub fn side_by_side(
    machine: &Machine,
    events: &str,
    probes: &[Probe],
    program: &str,
) -> Result<[(&'static str, f64); 3]> {
    // perf has one event for all system calls, and takes many seconds to close one for each.
    let for_perf = events.replace("syscalls:*", "raw_syscalls:*");
    let times = [
        (TRIPLINE, machine.run(&format!("tripline trace -e {events} -- {program}"))?.traced),
        (PERF, machine.run(&perf_record(&format!("-e {for_perf}"), program))?.traced),
        (BPFTRACE, machine.run(&bpftrace(probes, program))?.traced),
    ];
    ensure!(fs::metadata(machine.path(OUTPUT))?.len() > 1000, "bpftrace's probes saw nothing");
    Ok(times)
}

/// The least that any eBPF tracer of system calls can cost.
pub fn floor(program: &str) -> String {
    bpftrace_script("rawtracepoint:sys_enter {}", program)
}

/// Runs a program while a private ftrace instance records its `events`, and nobody reads them. Its
/// own small buffer is the faster for that, since it stays in the cache.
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
