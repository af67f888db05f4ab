//! The scheduler's spans against `schedstat` and `getrusage`, beside a stranger on the same CPU.

use std::fs;

use serde_json::Value;
use tripline_tests::guest::{self, Kernel};
use tripline_tests::{Run, Stream, tripline};

use super::{MILLISECOND, number, parse, program, waits};

const SPANS: &str = "--span sched:runqueue --span sched:offcpu";

fn total(spans: &[&Value]) -> u64 {
    spans.iter().map(|span| number(&span["duration"])).sum()
}

/// `said` holds the workload's two accounts of itself.
#[track_caller]
fn assert_agrees(stream: &Stream, said: &str) {
    let accounts = said.lines().filter_map(|line| line.strip_prefix("account "));
    let accounts = accounts.map(|line| Vec::from_iter(line.split(' ').flat_map(str::parse::<u64>)));
    let [first, last] = &Vec::from_iter(accounts)[..] else { panic!("no accounts in {said}") };
    let [waited, sleeps, preemptions] = [1, 2, 3].map(|column| last[column] - first[column]);
    let all = stream.of_type("span");
    assert!(all.iter().all(|span| span["comm"] != "hog"), "a stranger has a span");
    let spans = |name: &str| {
        let is_inside = |span: &&Value| (first[0]..last[0]).contains(&number(&span["ts"]));
        Vec::from_iter(all.iter().copied().filter(|span| span["span"] == name).filter(is_inside))
    };
    let (runqueue, offcpu) = (spans("sched:runqueue"), spans("sched:offcpu"));
    let count = |spans: &[&Value], field: &str, name: &str| {
        spans.iter().filter(|span| span["start_names"][field] == name).count() as u64
    };
    let summary = stream.summary();
    assert!(preemptions > 0 && sleeps > 0, "{said}");
    assert_eq!(count(&runqueue, "cause", "preemption"), preemptions, "{summary}");
    assert_eq!(count(&runqueue, "cause", "wakeup"), sleeps, "{summary}");
    assert_eq!(
        [count(&offcpu, "state", "R"), offcpu.len() as u64],
        [preemptions, preemptions + sleeps]
    );
    assert!(
        runqueue.iter().chain(&offcpu).all(|it| it["comm"] == "compete" && it["pid"] == it["tid"])
    );
    // The kernel reads its clock once for a switch, and the programs a little later.
    let tolerance = waited / 10 + runqueue.len() as u64 * MILLISECOND / 2;
    assert!(total(&runqueue).abs_diff(waited) < tolerance, "{} against {waited}", total(&runqueue));
    assert!(total(&offcpu) > total(&runqueue));
    assert!(runqueue.iter().any(|span| span["end"]["prev_comm"] != "swapper/0"));
}

/// In guests, since some hosts' kernels hide a few tasks' switches from every tracer.
#[test]
fn guest_waits_for_a_cpu_are_those_that_the_kernel_counts() {
    guest::on(&[Kernel::V5_10, Kernel::V7_3, Kernel::Arm64], || {
        agrees_for_a_command_a_process_and_a_thread();
        agrees_on_replay_of_spans_or_of_plain_tracepoints();
    });
}

fn agrees_for_a_command_a_process_and_a_thread() {
    let _hog = waits(&["hog"]);
    let line = format!("trace --format json {SPANS} -- {} compete", program("waits"));
    let finished = tripline(&line).run().success();
    assert_agrees(&parse(&finished), &finished.stderr);

    for option in ["-p", "-t"] {
        let mut target = waits(&["compete", "later"]);
        let line = format!("trace --format json {SPANS} {option} {}", target.pid());
        let agent = tripline(&line).start().armed();
        target.send_line();
        let said = target.finish().success().stderr;
        assert_agrees(&parse(&agent.finish().success()), &said);
    }
}

fn agrees_on_replay_of_spans_or_of_plain_tracepoints() {
    let (_hog, directory) = (waits(&["hog"]), tempfile::tempdir().unwrap());
    for (name, events) in [("own", SPANS), ("plain", "-e sched:sched_switch,sched:sched_wakeup")] {
        let file = directory.path().join(name).display().to_string();
        let line = format!("record -o {file} {events} -- {} compete", program("waits"));
        let said = tripline(&line).run().success().stderr;
        let replayed = tripline(&format!("report {file} --format json {SPANS}")).run().success();
        assert_agrees(&parse(&replayed), &said);
    }
}

#[test]
fn guest_a_cgroup_and_the_whole_machine_agree_too() {
    guest::on(&[Kernel::V6_12], || {
        let _hog = waits(&["hog"]);
        fs::create_dir("/sys/fs/cgroup/app").unwrap();
        for scope in ["--cgroup /app", "-a --filter 'comm == compete'"] {
            let mut target = waits(&["compete", "later"]);
            fs::write("/sys/fs/cgroup/app/cgroup.procs", target.pid().to_string()).unwrap();
            let agent = tripline(&format!("trace --format json {SPANS} {scope}")).start().armed();
            target.send_line();
            let said = target.finish().success().stderr;
            assert_agrees(&parse(&agent.interrupt().success()), &said);
        }
    });
}

#[test]
fn time_off_the_cpu_has_the_threads_own_stack() {
    let line = "trace --format json --span sched:offcpu --filter 'state == S' --call-graph dwarf";
    let stream =
        parse(&tripline(&format!("{line} -- {} alarmed", program("waits"))).run().success());
    let is_nap = |span: &&Value| {
        span["stack"].as_array().is_some_and(|it| it.iter().any(|it| it["symbol"] == "take_naps"))
    };
    let naps = Vec::from_iter(stream.of_type("span").into_iter().filter(is_nap));
    assert!((1..=10).contains(&naps.len()), "{}", stream.summary());
}

#[test]
fn a_written_span_belongs_to_the_thread_that_is_woken() {
    // The stranger is woken by the traced shell, which must not start a span for it.
    let directory = tempfile::tempdir().unwrap();
    let fifo = directory.path().join("fifo").display().to_string();
    std::process::Command::new("mkfifo").arg(&fifo).run().success();
    let stranger = waits(&["open", &fifo]);
    super::unfinished::wait_until_blocked(stranger.pid());
    let span = "sched:sched_waking(pid)..sched:sched_switch(next_pid)";
    let script = format!(": > {fifo}; exec {} alarmed", program("waits"));
    let stream = parse(
        &tripline(&format!("trace --format json --span '{span}' -- sh -c '{script}'"))
            .run()
            .success(),
    );
    let all = [stream.of_type("span"), stream.of_type("unfinished")].concat();
    assert!(all.iter().any(|span| span["comm"] == "alarmed"), "{}", stream.summary());
    for span in all {
        assert_ne!(span["tid"], stranger.pid(), "{span}");
        assert_eq!([&span["tid"], &span["pid"]], [&span["start"]["pid"]; 2], "{span}");
    }
}
