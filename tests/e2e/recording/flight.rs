//! The flight recorder.

use std::fs;

use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Signal, Stream, fixture, workload};

use super::Desk;
use super::replay::attach;

#[test]
fn a_trigger_saves_the_window_before_it_and_a_tail() {
    let desk = Desk::new();
    let mut target = workload("lseek --count 100000 --rate 1000 --wait").start().ready();
    let options = format!("-o a.tl --last 100ms --tail 20ms -e {EVENT} --trigger 'offset == 400'");
    let record = attach(&desk, &options, &target);
    target.send_line();
    record.finish().success().says("covers 100.000ms");

    let stream = desk.report("a.tl");
    let offsets = stream.integers(EVENT, "offset");
    assert!(offsets.iter().copied().eq(offsets[0]..=offsets[offsets.len() - 1]));
    let times: Vec<_> = stream.events(EVENT).iter().map(|it| it["ts"].as_u64().unwrap()).collect();
    let trigger = times[(400 - offsets[0]) as usize];
    assert!(times.iter().all(|ts| (trigger - 100_000_000..=trigger + 20_000_000).contains(ts)));
}

#[test]
fn sigusr1_and_the_end_of_the_target_each_save_the_window() {
    let desk = Desk::new();
    let mut target = workload("lseek --count 5 --wait --linger").start().ready();
    let mut record = attach(&desk, &format!("-o a.tl --last 1h --snapshots 2 -e {EVENT}"), &target);
    target.send_line();
    target.wait_for_stderr("done");
    record.signal(Signal::USR1);
    record.wait_for_stderr("SIGUSR1");
    desk.report("a.tl");
    target.send_line();
    record.finish().success().says("the end of the capture");
    assert_eq!(desk.report("a.2.tl").integers(EVENT, "offset"), [0, 1, 2, 3, 4]);
}

/// The window in which the fixture ends, and what `record` said.
fn crash(prefix: &str, mode: &str, status: i32) -> (Stream, String) {
    let (desk, program) = (Desk::new(), fixture("crash"));
    let record = format!("record -o a.tl --last 1h --tail 1h --trigger-on-crash -e {EVENT}");
    let run = desk.run(&format!("{record} -- {prefix} {} {mode}", program.display()));
    let said = run.exits_with(status).stderr;
    let stream = desk.report("a.tl");
    assert_eq!(stream.events(EVENT).len(), 10);
    (stream, said)
}

#[track_caller]
fn assert_dying_stack(stream: &Stream) {
    let stacks = stream.events("crash:signal").into_iter().filter_map(|it| it["stack"].as_array());
    assert!(stacks.flatten().any(|frame| frame["symbol"] == "doomed"), "{:?}", stream.lines);
}

#[test]
fn every_death_by_signal_triggers_and_has_its_stack() {
    for (mode, signal) in [("segv", 11), ("term", 15), ("abort", 6), ("kill", 9)] {
        let (stream, said) = crash("", mode, 128 + signal);
        assert!(said.contains("before the crash of crash"), "{mode}: {said}");
        assert_dying_stack(&stream);
    }
}

#[test]
fn a_death_triggers_though_the_parent_ignores_sigchld() {
    for (mode, signal) in [("unheard term", 15), ("unheard kill", 9)] {
        let (stream, said) = crash("", mode, 0);
        assert!(said.contains("before the crash of crash"), "{mode}: {said}");
        assert_eq!(stream.integers("crash:death", "sig"), [signal; 2]);
    }
}

#[test]
fn an_exit_or_a_harmless_signal_is_no_crash_on_host() {
    for mode in ["exit", "handled", "ignored"] {
        let (_, said) = crash("", mode, 0);
        assert!(said.contains("the end of the capture"), "{mode}: {said}");
    }
}

#[test]
fn an_oom_kill_triggers_in_a_guest() {
    guest::on(&[Kernel::V6_12], || {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
        fs::create_dir("/sys/fs/cgroup/small").unwrap();
        fs::write("/sys/fs/cgroup/small/memory.max", "16M").unwrap();
        let confined = "sh -c 'echo $$ >/sys/fs/cgroup/small/cgroup.procs; exec $0 $1'";
        let (stream, said) = crash(confined, "oom", 137);
        assert!(said.contains("an OOM kill"), "{said}");
        assert_dying_stack(&stream);
    });
}
