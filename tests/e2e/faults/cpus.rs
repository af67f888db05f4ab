use std::fs;

use tripline_tests::guest::{self, Guest, Kernel};
use tripline_tests::lseek::{EVENT, WATCH};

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
