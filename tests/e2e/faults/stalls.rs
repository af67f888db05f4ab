use std::thread::sleep;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};
use tripline_tests::guest::{self, Guest, Kernel};
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Signal, workload};

use super::{Traced, assert_accounted, tracing};

#[test]
fn an_agent_stopped_for_seconds_keeps_order_and_count() {
    let mut traced = Traced::start("--count 3000 --threads 4 --rate 1000 --hop", "-m 64K");
    traced.agent.wait_for_stdout(r#""type":"event""#);
    traced.agent.signal(Signal::STOP);
    sleep(Duration::from_secs(2));
    traced.agent.signal(Signal::CONT);
    assert_accounted(&traced.finish(), 4, 3000);
}

#[test]
fn a_cpu_stalled_inside_a_program_in_a_guest() {
    guest::on(&[Kernel::V6_12], || {
        let mut traced = Traced::start("--count 1000000000 --threads 4 --rate 100 --hop", "");
        // Before the clock is read, after it, and while the record is being filled in.
        for steps in (0..200).step_by(25) {
            guest::stall_cpu("bpf_ktime_get_ns", steps);
        }
        traced.wait_for_new(&[EVENT]);
        traced.interrupt().assert_nothing_lost(EVENT);
    });
}

#[test]
fn every_kind_of_writer_nests_on_one_preemptible_cpu_in_a_guest() {
    // Only one CPU's tick writes the watched variable (`tick_sched_do_timer`), and a hit is in scope
    // only if the workload is running there. Without NO_HZ that duty stays with CPU 0.
    Guest::new(Kernel::V7_3).cpus(2).boot_arguments("nohz=off").test(|| {
        const INTRUDERS: [&str; 4] = [
            "timer:hrtimer_expire_entry",
            "sched:sched_switch",
            "cpu-clock",
            "mem:tick_next_period@kernel:w",
        ];
        let options = format!("-e {} -F 1000", INTRUDERS.join(","));
        let pin = |cpu| {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only).unwrap();
        };
        pin(0);
        let mut workload = workload("lseek --wait --count 4000 --threads 8").start().ready();
        pin(1);
        let agent = tracing(&workload, &options).start().armed();
        workload.send_line();
        let trace = Traced { workload, agent }.finish();
        assert_accounted(&trace, 8, 4000);
        for intruder in INTRUDERS {
            assert!(!trace.events(intruder).is_empty(), "no {intruder} in {}", trace.summary());
        }
    });
}
