use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Instant;

use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::{EVENT, WATCH};
use tripline_tests::{Run, Signal, fixture, tripline, workload};

use super::{
    Traced, assert_accounted, programs_are_loaded, shell, tracing, wait_until_nothing_is_loaded,
};

#[test]
fn each_child_of_a_fork_storm_is_traced() {
    let line = format!("trace --format json -e {EVENT} -- workload fork-storm 300");
    let trace = tripline(&line).run().trace();
    assert_eq!(trace.integers(EVENT, "offset"), Vec::from_iter(0..300));
    let pids: BTreeSet<_> = trace.events(EVENT).iter().map(|seek| seek["pid"].as_u64()).collect();
    assert_eq!(pids.len(), 300);
}

#[test]
fn strangers_that_reuse_traced_pids_stay_out_in_a_guest() {
    guest::on(&[Kernel::V5_10], || {
        // The kernel then has only the pids from 300 to 399 to hand out again.
        shell("echo 400 >/proc/sys/kernel/pid_max");
        let storm = "sh -c 'workload fork-storm 500; echo stormed >&2; read end || true'";
        let line = format!("trace --format json -e {EVENT} --filter 'fd == 1000' -- {storm}");
        let mut agent = tripline(&line).start();
        agent.wait_for_stderr("stormed");
        workload("fork-storm 200").run().success();
        assert_eq!(agent.finish().trace().integers(EVENT, "offset"), Vec::from_iter(0..500));
    });
}

/// The table of tasks has room for every id. That of watched variables holds 16,384 pairs of a
/// process and a watch.
#[test]
fn more_processes_than_the_watches_table_holds_are_each_a_gap_on_host() {
    const CHILDREN: usize = 4200;
    let names = ["a", "b", "c", "d"];
    let events = names.map(|name| format!("-e mem:counter:w/name={name}/")).join(" ");
    let line = format!(
        "trace --format json {events} -- {} crowd {CHILDREN}",
        fixture("watched").display()
    );
    let trace = tripline(&line).run().trace();
    for name in names {
        let (hits, gaps) = (trace.events(name).len(), trace.gaps(name).len());
        assert!(hits + gaps == CHILDREN && gaps > 0, "{name}: {hits} hits and {gaps} gaps");
    }
}

#[test]
fn two_agents_each_see_everything() {
    let mut target = workload("lseek --wait --count 2000 --threads 2 --write").start().ready();
    let agents = [(); 2].map(|()| tracing(&target, "").start().armed());
    target.send_line();
    target.finish().success();
    for agent in agents {
        let trace = agent.finish().trace();
        assert_accounted(&trace, 2, 2000);
        trace.assert_nothing_lost(EVENT);
    }
}

#[test]
fn kill_9_at_any_moment_leaves_nothing_behind_in_a_guest() {
    guest::on(&[Kernel::V6_12], || {
        const MOMENTS: u32 = 6;
        let options = format!("-e {WATCH},sched:sched_switch");
        let began = Instant::now();
        let Traced { workload: mut target, agent } =
            Traced::start("--count 1000000000 --rate 500 --write", &options);
        let start_up = began.elapsed();
        assert!(programs_are_loaded());
        drop(agent);
        // Spread over the start-up and a little beyond; the machine's jitter does the rest.
        for moment in 1..=MOMENTS {
            let agent = tracing(&target, &options).start();
            sleep(start_up * moment / (MOMENTS - 1));
            agent.signal(Signal::KILL);
            agent.finish();
            wait_until_nothing_is_loaded();
        }
        target.wait_for("the target to be sleeping, not stopped or dead", |target| {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", target.pid()));
            stat.is_ok_and(|stat| stat.contains(") S "))
        });
    });
}
