//! Watches, probes, stacks and debug information.

use std::fs;

use anyhow::Result;
use tripline_tests::fixture;

use super::cost::added_to_each;
use super::{Experiment, programs};
use crate::machine::{Machine, OUTPUT, timed};
use crate::peers::{self, BPFTRACE, PERF, PERF_SCRIPT, Probe};
use crate::results::Target::Ratio;
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "watch", runs: 3, run: watch },
    Experiment { name: "stacks", runs: 3, run: stacks },
    Experiment { name: "stack-cost", runs: 5, run: stack_cost },
    Experiment { name: "uprobe", runs: 3, run: uprobe },
    Experiment { name: "debug-info", runs: 3, run: debug_info },
];

const GDB: &str = "gdb";
const MEMBER: &str = "config.limits[2].max";

fn watch(machine: &Machine, results: &mut Results) -> Result<()> {
    const ADDED: Measure = Measure {
        name: "time added to each write of a watched variable",
        unit: "µs",
        targets: &[Ratio(1.1, &[PERF])],
    };
    let (writes, under_gdb) = (machine.sized(100_000), machine.sized(5_000));
    let busy = fixture("busy").display().to_string();
    machine.run(&busy)?;
    let address = fs::read_to_string(machine.path(OUTPUT))?;
    let program = timed(&format!("{busy} write {writes}"));
    let bare = machine.untraced(&program)?;
    // The outer command is `workload`, which has no such variable, so Tripline is timed whole.
    let named = format!("tripline trace -e mem:{MEMBER}:w -- {busy} write");
    let ours =
        machine.run(&format!("{named} {writes}"))?.wall - machine.run(&format!("{named} 1"))?.wall;
    let perf = machine.run(&peers::perf_record(&format!("-c 1 -e mem:{address}/8:w"), &program))?;
    results.add(ADDED, TRIPLINE, ours / f64::from(writes) / 1e3);
    results.add_excess(ADDED, PERF, perf.traced, bare, 1e3 * f64::from(writes));

    let gdb =
        format!("gdb -batch -ex 'watch {MEMBER}' -ex 'ignore 1 {writes}' -ex run --args {busy}");
    let gdb = machine.run(&format!("{gdb} write {under_gdb}"))?.wall
        - machine.run(&format!("{gdb} write 1"))?.wall;
    results.add(ADDED, GDB, gdb / f64::from(under_gdb) / 1e3);
    Ok(())
}

fn stacks(machine: &Machine, results: &mut Results) -> Result<()> {
    let calls = format!("{} call {}", fixture("busy").display(), machine.sized(200_000));
    for (name, events, program) in [
        ("tracer's CPU time for 200,000 named stacks", "syscalls:sys_enter_getppid", calls),
        ("tracer's CPU time to profile a compile", "cpu-clock -F 5000", programs::make(machine)),
    ] {
        let measure = Measure { name, unit: "ms", targets: &[Ratio(0.5, &[PERF])] };
        let (options, program) = (format!("-g -e {events}"), timed(&program));
        let ours = machine.run(&format!("tripline trace {options} -- {program}"))?.cpu;
        let perf = machine.run(&peers::perf_record(&options, &program))?.cpu
            + machine.run(PERF_SCRIPT)?.cpu;
        results.add(measure, TRIPLINE, ours / 1e6);
        results.add(measure, PERF, perf / 1e6);
    }
    Ok(())
}

fn stack_cost(machine: &Machine, results: &mut Results) -> Result<()> {
    const CALL: Probe = Probe::syscall(libc::SYS_getppid, "%s%s", "kstack, ustack");
    const SWITCH: Probe = Probe::new("sched_switch", "%s%s", "kstack, ustack");
    let added = |name| Measure { name, unit: "ns", targets: &[Ratio(0.5, &[PERF, BPFTRACE])] };
    let calls = (&*format!("{} call", fixture("busy").display()), 200_000);
    let measure = added("time added to each system call, with its stack");
    added_to_each(machine, results, measure, calls, "syscalls:sys_enter_getppid -g", &[CALL])?;
    let measure =
        added("time that `sched_switch` with stacks adds to a round trip through two pipes");
    let trips = ("workload ping-pong", 100_000);
    added_to_each(machine, results, measure, trips, "sched:sched_switch -g", &[SWITCH])
}

/// perf is left out, since it needs a probe that is defined for the whole machine.
fn uprobe(machine: &Machine, results: &mut Results) -> Result<()> {
    const ADDED: Measure = Measure {
        name: "time added to each call of a probed function",
        unit: "ns",
        targets: &[Ratio(1.1, &[BPFTRACE])],
    };
    let calls = machine.sized(2_000_000);
    let program = fixture("calls").display().to_string();
    let probe = format!("uprobe:{program}:leaf");
    let print = r#"printf("%llu %s %d %d %lx\n", nsecs, comm, tid, cpu, arg0)"#;
    // bpftrace probes only its command's own process, so each tool is timed whole.
    let each_call = |line: &dyn Fn(String) -> String| {
        let wall = |count| machine.run(&line(format!("{program} {count}"))).map(|it| it.wall);
        anyhow::Ok((wall(calls)? - wall(1)?) / f64::from(calls))
    };
    let bare = each_call(&|it| it)?;
    let ours = each_call(&|it| format!("tripline trace -e {probe} -- {it}"))?;
    results.add(ADDED, TRIPLINE, ours - bare);
    let script = format!("{probe} {{ {print}; }}");
    results.add(ADDED, BPFTRACE, each_call(&|it| peers::bpftrace_script(&script, &it))? - bare);
    Ok(())
}

fn debug_info(machine: &Machine, results: &mut Results) -> Result<()> {
    const RESOLVE: Measure = Measure {
        name: "finding a member in 200 MB of debug information",
        unit: "ms",
        targets: &[Ratio(0.5, &[GDB])],
    };
    if !machine.path("large").exists() {
        link_large_program(machine)?;
    }
    let ours = machine.run(&format!("tripline stat -e mem:{MEMBER}:w -- ./large write 1"))?;
    let gdb = machine.run(&format!("gdb -batch -ex 'print &{MEMBER}' large"))?;
    results.add(RESOLVE, TRIPLINE, ours.wall / 1e6);
    results.add(RESOLVE, GDB, gdb.wall / 1e6);
    Ok(())
}

/// `busy`, after 200 MB of other compilation units' types.
fn link_large_program(machine: &Machine) -> Result<()> {
    let record =
        |n| format!("struct record{n} {{ long id{n}; char *name, tag[8]; int a, b, c; }};\n");
    fs::write(machine.path("types.c"), (0..5000).map(record).collect::<String>())?;
    machine.run("gcc -c -g -fno-eliminate-unused-debug-types types.c")?;
    machine.run("objcopy --dump-section .debug_info=info types.o")?;
    let copies = 200_000_000_u64.div_ceil(fs::metadata(machine.path("info"))?.len());
    let main = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/busy.c");
    machine.run(&format!("gcc -g -o large {} {main}", "types.o ".repeat(copies.try_into()?)))?;
    Ok(())
}
