//! What the service costs: idle, under a steady load, and when it only aggregates.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tripline_tests::Run;
use tripline_tests::lseek::EVENT;
use tripline_tests::service::{Service, Target, Usage};

use super::Experiment;
use crate::machine::{Machine, timed, traced_group, wait_for_closers};
use crate::peers::{self, BPFTRACE, LSEEK_PROBE};
use crate::results::Target::{AtMost, Ratio};
use crate::results::{Measure, Results, TRIPLINE};

pub const EXPERIMENTS: &[Experiment] = &[
    Experiment { name: "serve-idle", runs: 1, run: idle },
    Experiment { name: "serve-load", runs: 3, run: load },
    Experiment { name: "aggregate", runs: 5, run: aggregate },
    Experiment { name: "serve-many", runs: 1, run: many },
];

/// The packaged captures, confined to a process that does nothing.
fn idle(_: &Machine, results: &mut Results) -> Result<()> {
    const TIME: Duration = Duration::from_secs(20);
    let target = Target::start("true");
    let packaged = include_str!("../../../../../packaging/tripline.toml");
    let captures = packaged.lines().skip_while(|line| !line.starts_with("[capture."));
    let count = packaged.lines().filter(|line| line.starts_with("[capture.")).count();
    let scoped = captures.map(|line| match line.starts_with("[capture.") {
        true => format!("{line}\npid = {}\n", target.pid()),
        false => format!("{line}\n"),
    });
    let service = Service::start(&scoped.collect::<String>());
    ensure!(
        service.metric("tripline_capture_state state=running") == count as f64,
        service.process.stderr()
    );
    sleep(Duration::from_secs(1));
    let before = service.usage();
    sleep(TIME);
    let Usage { cpu, wakeups, resident_mib, .. } = service.usage();
    let each_second = |change: f64| change / TIME.as_secs_f64();
    let mut add =
        |name, unit, targets, value| results.add(Measure { name, unit, targets }, TRIPLINE, value);
    add(
        "idle service, with the packaged captures: CPU",
        "% of a core",
        &[AtMost(0.1)],
        100.0 * each_second(cpu - before.cpu),
    );
    add("idle service: wakeups", "a second", &[AtMost(2.0)], each_second(wakeups - before.wakeups));
    add("idle service: resident memory", "MiB", &[AtMost(32.0)], resident_mib);

    // Whoever sends an interrupt is the current task of these events.
    let pid = service.process.pid();
    let watcher = format!("stat --format json -p {pid} -d 11s -e csd:csd_queue_cpu");
    let counted = tripline_tests::tripline(&watcher).run().success().stdout;
    let calls = tripline_tests::Stream::parse(&counted).of_type("count")[0]["value"].as_f64();
    add(
        "idle service: calls sent to other CPUs",
        "in 11 s",
        &[AtMost(0.0)],
        calls.context("the calls were not counted")?,
    );
    Ok(())
}

fn load(_: &Machine, results: &mut Results) -> Result<()> {
    const SHARE: Measure = Measure {
        name: "service at 100,000 events a second, into a recording and metrics: CPU",
        unit: "% of a core",
        targets: &[AtMost(3.0)],
    };
    let mut target = Target::start("$W lseek --count 300000 --rate 100000");
    let mut service = Service::start(&format!(
        "[capture.a]\npid = {}\nevent = '{EVENT}'\nby = 'comm'\nrate-limit = 0\nrecording = true",
        target.pid()
    ));
    wait_for_closers()?;
    let (before, began) = (service.usage(), Instant::now());
    target.go();
    service.metrics();
    results.add(
        SHARE,
        TRIPLINE,
        100.0 * (service.usage().cpu - before.cpu) / began.elapsed().as_secs_f64(),
    );
    service.wait_for_metric("tripline_output_queue_bytes", |bytes| bytes == 0.0);
    ensure!(service.stop().log.contains("stopped: 0 lost, 0 dropped"), "it lost events");
    Ok(())
}

fn aggregate(machine: &Machine, results: &mut Results) -> Result<()> {
    let calls = machine.sized(1_000_000);
    let program = timed(&format!("workload lseek --count {calls}"));
    let entry = LSEEK_PROBE.head();
    let exit = format!("rawtracepoint:sys_exit /gid == {}/", traced_group());
    let bare = machine.untraced(&program)?;
    let timing = |action: &str| {
        format!(
            "{entry} {{ @s[tid] = nsecs; }} {exit} {{ $s = @s[tid]; if ($s) {{ {action} @s[tid] = 0; }} }}"
        )
    };
    for (name, keys, script) in [
        (
            "time added to an `lseek` that is only counted",
            format!("event = '{EVENT}'"),
            format!("{entry} {{ @ = count(); }}"),
        ),
        (
            "the same, counted by `comm`",
            format!("event = '{EVENT}'\nby = 'comm'"),
            format!("{entry} {{ @[comm] = count(); }}"),
        ),
        (
            "the same, in a histogram of its duration",
            "span = 'syscalls:lseek'".into(),
            timing("@ = hist(nsecs - $s);"),
        ),
    ] {
        let measure = Measure { name, unit: "ns", targets: &[Ratio(1.0, &[BPFTRACE])] };
        let mut waiting = machine.waiting(&program);
        let service = Service::start(&format!("[capture.a]\npid = {}\n{keys}", waiting.pid()));
        results.add_excess(measure, TRIPLINE, waiting.run()?, bare, calls.into());
        ensure!(service.metric(&format!("tripline_events_total event={EVENT}")) >= calls.into());
        service.stop();
        let theirs = machine.run(&peers::bpftrace_script(&script, &program))?.traced;
        results.add_excess(measure, BPFTRACE, theirs, bare, calls.into());
    }

    const SLOW: Measure = Measure {
        name: "the same, under `trace --span 'syscalls:*' --min 10ms`",
        unit: "ns",
        targets: &[Ratio(1.0, &[BPFTRACE])],
    };
    let ours = format!("tripline trace --span 'syscalls:*' --min 10ms -- {program}");
    let script = timing(r#"if (nsecs - $s > 10000000) { printf("%d %d\n", tid, nsecs - $s); }"#);
    for (tool, line) in [(TRIPLINE, ours), (BPFTRACE, peers::bpftrace_script(&script, &program))] {
        results.add_excess(SLOW, tool, machine.run(&line)?.traced, bare, calls.into());
    }
    Ok(())
}

/// As many captures as a file may have, each with an output, on one tracepoint.
fn many(_: &Machine, results: &mut Results) -> Result<()> {
    let mut target = Target::start("$W lseek --count 1");
    let pid = target.pid();
    let capture = |number| {
        format!(
            "[capture.c{number}]\npid = {pid}\nevent = 'sched:sched_process_exec'\njson = true\n"
        )
    };
    let began = Instant::now();
    let mut service = Service::start(&String::from_iter((0..256).map(capture)));
    let start = began.elapsed().as_secs_f64();
    target.go();
    service.wait_for_metric("tripline_output_delivered_total", |events| events == 256.0);
    sleep(Duration::from_secs(1));
    let threads = std::fs::read_dir(format!("/proc/{}/task", service.process.pid()))?.count();
    let kernel = service.metric("tripline_kernel_memory_bytes") / f64::from(1 << 20);
    let mut add =
        |name, unit, targets, value| results.add(Measure { name, unit, targets }, TRIPLINE, value);
    add("256 captures: time to start", "s", &[AtMost(2.8)], start);
    add("256 captures: kernel memory", "MiB", &[AtMost(200.0)], kernel);
    add("256 captures: threads", "when idle", &[AtMost(128.0)], threads as f64);
    add("256 captures: resident memory", "MiB", &[], service.usage().resident_mib);
    service.stop();
    Ok(())
}
