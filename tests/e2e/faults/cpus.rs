use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use tripline_tests::guest::{self, Guest, Kernel};
use tripline_tests::lseek::{EVENT, WATCH};
use tripline_tests::service::Service;
use tripline_tests::{Run, Stream, tripline, workload_path};

use super::{Traced, assert_accounted, shell};

const ENDLESS: &str = "--count 1000000000 --rate 200 --write";

fn set_online(cpu: u32, online: bool) {
    let state = format!("/sys/devices/system/cpu/cpu{cpu}/online");
    fs::write(state, u8::from(online).to_string()).unwrap();
}

fn pin(traced: &Traced, cpu: u32) {
    shell(&format!("taskset -pc {cpu} {}", traced.workload.pid()));
}

/// Moves the workload to a CPU, and waits until both its calls and its writes arrive from there.
#[track_caller]
fn visit(traced: &mut Traced, cpu: u32) {
    pin(traced, cpu);
    for event in [EVENT, WATCH] {
        traced.wait_for_new(&[event, &format!(r#""cpu":{cpu},"#)]);
    }
}

#[test]
fn cpus_that_are_absent_or_go_away_in_a_guest() {
    guest::on(&[Kernel::V5_10, Kernel::V7_3, Kernel::Arm64], || {
        set_online(1, false);
        let trace = Traced::start("--count 300 --hop", "").finish();
        assert_accounted(&trace, 1, 300);
        assert_eq!(trace.events(EVENT).len(), 300);
        assert!(trace.events(EVENT).iter().any(|event| event["cpu"] == 3));

        let mut traced = Traced::start(ENDLESS, &format!("-e {WATCH}"));
        visit(&mut traced, 2);
        set_online(2, false);
        visit(&mut traced, 3);
        set_online(2, true);
        visit(&mut traced, 2);

        // Too quickly for the mask of online CPUs to show it.
        traced.agent.signal(tripline_tests::Signal::STOP);
        set_online(3, false);
        set_online(3, true);
        pin(&traced, 3);
        traced.agent.signal(tripline_tests::Signal::CONT);
        visit(&mut traced, 0);
        visit(&mut traced, 3);
        traced.interrupt();
    });
}

#[test]
fn a_cpu_that_first_comes_online_mid_trace_in_a_guest() {
    Guest::new(Kernel::V6_12).boot_arguments("maxcpus=2").test(|| {
        let mut traced = Traced::start(ENDLESS, &format!("-e {WATCH}"));
        visit(&mut traced, 1);
        set_online(3, true);
        visit(&mut traced, 3);
        traced.interrupt();
    });
}

/// Each tool is idle when its CPU arrives, and a second later must miss nothing there.
#[test]
fn rings_counters_and_watches_are_back_within_a_second_in_a_guest() {
    guest::on(&[Kernel::V5_10, Kernel::V7_3, Kernel::Arm64], || {
        const CALLS: usize = 500;
        set_online(3, false);
        // QEMU reports a hit to only one of several watches on an address, so one tool has it.
        let (watch, execs) = (format!("{WATCH}u"), "sched:sched_process_exec");
        let line = format!("stat -v --format json -a -e {EVENT} --filter 'fd == 1000'");
        let mut stat = tripline(&line).start();
        stat.wait_for_stderr("counting\n");
        let service = Service::start(&format!("[capture.a]\nall-cpus = true\ncounter = '{execs}'"));
        let line = format!("trace --format json -a -e {EVENT} --filter 'fd == 1000' -e {watch}");
        let agent = tripline(&line).start().armed();

        let run_on = |cpu: &str| {
            let mut pinned = Command::new("taskset");
            pinned.args(["-c", cpu]).arg(workload_path());
            pinned.args(["lseek", "--write", "--count", &CALLS.to_string()]).run().success();
        };
        let execs_before = service.metric("tripline_perf_total");
        run_on("2");
        for (cpu, online) in [(2, false), (2, true), (3, true)] {
            set_online(cpu, online);
        }
        sleep(Duration::from_secs(1));
        run_on("2");
        run_on("3");

        let trace = agent.interrupt().trace();
        assert_eq!([EVENT, &watch].map(|it| trace.events(it).len()), [3 * CALLS; 2]);
        assert!(trace.gaps(&watch).iter().any(|gap| gap["cause"] == "cpu_offline"));
        let counted = stat.interrupt().success().says("3 came online");
        assert_eq!(Stream::parse(&counted.stdout).lines[0]["value"], 3 * CALLS);
        // Each run is `taskset`, and then the workload on its CPU.
        assert_eq!(service.metric("tripline_perf_total") - execs_before, 6.0);
    });
}
