//! Each thing that Tripline needs of a host, tried on this process.

use std::ffi::CString;
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Check;
use crate::capture::Capture;
use crate::host::kernel::features::Features;
use crate::host::kernel::kallsyms::Kallsyms;
use crate::host::kernel::pmu::Pmus;
use crate::host::process::launch::Child;
use crate::host::{cgroup, cpus};
use crate::options::EventArgs;
use crate::perf::Request;
use crate::plan::request::DEFAULT_QUEUE_SIZE;
use crate::plan::resolve::probe;
use crate::spec::event::Selection;
use crate::spec::scope::{Scope, Tasks};
use crate::stat::Counting;
use crate::sys::ptrace::Tracee;
use crate::{perf, spec};

type Attempt = fn(&Kallsyms) -> Result<()>;

const CAPABILITIES: &[(&str, &str, Attempt)] = &[
    ("eBPF", "trace, record and serve", |_| ebpf()),
    ("software counters", "stat", |_| counts("task-clock:u")),
    ("kernel mode", "events without :u", |_| counts("task-clock")),
    ("whole CPUs", "-a and -C", |_| opens("cpu-clock", Tasks::All).map(drop)),
    ("cgroups", "--cgroup", |_| cgroups()),
    ("hardware counters", "cycles, cache and raw events", |_| counts("cycles:u")),
    ("sampling", "-F and -c", |_| counts("task-clock/freq=99/u")),
    ("tracepoints", "SYSTEM:NAME", |_| opens("sched:sched_switch:u", this_thread()).map(drop)),
    ("system calls", "syscalls:*", |_| counts("syscalls:sys_enter_read:u")),
    ("watches", "mem:", |_| watchpoints()),
    ("ptrace", "mem:NAME in a launched command", |_| ptrace()),
    ("uprobes", "uprobe:, uretprobe: and usdt:", |_| uprobes()),
    ("kprobes", "kprobe: and kretprobe:", |_| counts("kprobe:vfs_read")),
    ("kernel functions", "kernel names in perf.data, or before Linux 5.13", |table| {
        kernel_symbol(table, "schedule").map(drop)
    }),
    ("kernel variables", "mem:NAME@kernel", kernel_variables),
];

pub fn check() -> Vec<Check> {
    let table = Kallsyms::load("/proc".as_ref()).unwrap_or_default();
    let check = |&(name, needed_for, attempt): &(&str, _, Attempt)| Check {
        needed_for,
        ..Check::new(name, attempt(&table).err())
    };
    let mut checks = Vec::from_iter(CAPABILITIES.iter().map(check));
    // The checks come first, since they raise the limit on locked memory, which before Linux 5.11
    // another tracer may have used up. Whatever still stops the probing has failed the check of eBPF.
    let findings = Features::get().map(|it| it.findings()).unwrap_or_default();
    let features = findings.into_iter().map(|finding| Check {
        found: Some(finding.is_present),
        path: finding.path,
        ..Check::new(finding.name, None)
    });
    checks.extend(features);
    checks
}

fn this_thread() -> Tasks {
    Tasks::Threads(vec![rustix::thread::gettid().as_raw_pid() as u32])
}

fn opens(event: &str, tasks: Tasks) -> Result<Counting> {
    let selections = vec![Selection { events: spec::parse(event)?, ..Default::default() }];
    let cpus =
        (tasks != this_thread()).then(cpus::online).transpose()?.map(|all| all[..1].to_vec());
    let scope = Scope { tasks, unit: None, cpus, inherit: false, is_default: false, program: None };
    let mut counting =
        Counting::open(&EventArgs { selections, ..Default::default() }, &scope, &Pmus::host())?;
    counting.failures.pop_first().map_or(Ok(counting), |(_, error)| Err(error))
}

fn counts(event: &str) -> Result<()> {
    counts_while(event, || drop(std::fs::read("/proc/self/stat")))
}

/// A hypervisor can let an event open and then never count it.
fn counts_while(event: &str, mut work: impl FnMut()) -> Result<()> {
    // Where the scheduler's clock is the tick, even `task-clock` takes that long to move.
    const TIMEOUT: Duration = Duration::from_millis(200);
    let mut counters = opens(event, this_thread())?.counters;
    counters.enable()?;
    let (began, mut has_counted) = (Instant::now(), false);
    while !has_counted && began.elapsed() < TIMEOUT {
        work();
        has_counted = counters.read()?.values().any(|reading| reading.value > 0);
    }
    ensure!(
        has_counted,
        "{event} opens but counts nothing\n  fix: look at what the hypervisor passes through"
    );
    Ok(())
}

/// Creates the maps, loads and attaches the programs that follow tasks, and maps the rings.
fn ebpf() -> Result<()> {
    let scope = Scope {
        tasks: this_thread(),
        unit: None,
        cpus: None,
        inherit: false,
        is_default: false,
        program: None,
    };
    Capture::new(&scope, &[], &[], Default::default(), Default::default())?
        .start(None, DEFAULT_QUEUE_SIZE as usize)?;
    Ok(())
}

fn cgroups() -> Result<()> {
    let root = cgroup::find("/".as_ref()).ok();
    let root =
        root.context("cgroup2 is not mounted\n  fix: `mount -t cgroup2 none /sys/fs/cgroup`")?;
    opens("cpu-clock", Tasks::Cgroup(root)).map(drop)
}

fn watchpoints() -> Result<()> {
    let word = AtomicU64::new(0);
    counts_while(&format!("mem:{:p}/8:wu", &word), || black_box(&word).store(1, Ordering::SeqCst))
}

fn ptrace() -> Result<()> {
    let child = Child::disposable()?;
    Tracee::seize(child.pid()).map(drop).map_err(|error| {
        anyhow::anyhow!("cannot attach to a child: {error}\n  fix: grant CAP_SYS_PTRACE, or lower kernel.yama.ptrace_scope")
    })
}

/// By offset, since this program may have been stripped of its symbols.
fn uprobes() -> Result<()> {
    #[inline(never)]
    fn probed() {
        black_box("probed");
    }
    let address = probed as fn() as usize as u64;
    let maps = procfs::process::Process::myself()?.maps()?;
    let code = maps.iter().find(|map| (map.address.0..map.address.1).contains(&address));
    let offset = code
        .map(|map| address - map.address.0 + map.offset)
        .context("cannot find this program's code")?;
    let pmu = Pmus::host().named("uprobe").ok_or(probe::Error::Unsupported("uprobe"))?;
    let request = Request::new("a uprobe", pmu.type_, 0).with(|attr| attr.probe_offset = offset);
    let event =
        perf::open(&Request { probe_text: Some(CString::from(c"/proc/self/exe")), ..request })?;
    event.enable()?;
    black_box(probed as fn())();
    ensure!(event.read()? == [1], "a uprobe opens but does not fire");
    Ok(())
}

fn kernel_symbol(table: &Kallsyms, name: &str) -> Result<u64> {
    ensure!(
        !table.is_empty(),
        "/proc/kallsyms hides its addresses\n  fix: grant CAP_SYSLOG, and set kernel.kptr_restrict below 2"
    );
    let address = table.named(name).next().map(|symbol| symbol.address);
    address.with_context(|| format!("/proc/kallsyms does not list {name}\n  fix: use a kernel built with CONFIG_KALLSYMS_ALL"))
}

fn kernel_variables(table: &Kallsyms) -> Result<()> {
    // arm64 watches the kernel only on whole CPUs.
    let tasks = if cfg!(target_arch = "aarch64") { Tasks::All } else { this_thread() };
    opens(&format!("mem:{:#x}/8:w", kernel_symbol(table, "jiffies_64")?), tasks).map(drop)
}
