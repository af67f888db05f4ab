//! One timeline, from all CPUs.

use serde_json::Value;
use tripline_tests::lseek::{EVENT, FIRST_FD, WATCH};
use tripline_tests::{Run, tripline, workload};

#[test]
fn a_thread_that_changes_cpu_after_every_call_comes_out_whole_and_in_order() {
    let command = format!("trace --format json -e {EVENT} -- workload lseek --count 500 --hop");
    let trace = tripline(&command).run().trace();
    assert_eq!(trace.integers(EVENT, "offset"), Vec::from_iter(0..500));
    let cpus: Vec<_> = trace.events(EVENT).iter().map(|event| &event["cpu"]).collect();
    assert!(cpus[1..].windows(2).all(|pair| pair[0] != pair[1]), "it did not hop");
}

#[test]
fn calls_and_watched_writes_alternate_exactly() {
    let workload = "workload lseek --count 300 --hop --write";
    let trace =
        tripline(&format!("trace --format json -e {EVENT},{WATCH} -- {workload}")).run().trace();
    let step = |event: &&Value| match &event["fields"] {
        fields if event["event"] == EVENT => 2 * fields["offset"].as_i64().unwrap(),
        fields => 2 * fields["new"].as_i64().unwrap() - 1,
    };
    let steps: Vec<_> = trace.of_type("event").iter().map(step).collect();
    assert_eq!(steps, Vec::from_iter(0..600));
}

#[test]
fn many_threads_with_timers_nesting_inside_tear_and_repeat_nothing() {
    // Nine calls in ten are filtered, so that the run is long enough to meet timers.
    let (threads, count) = (8, 3000);
    let workload = format!("workload lseek --count {} --threads {threads}", 10 * count);
    let timer = "timer:hrtimer_expire_entry";
    let events = format!("-e {EVENT} --filter 'offset < {count}' -e {timer}");
    let trace = tripline(&format!("trace --format json {events} -- {workload}")).run().trace();
    let mut next = vec![0; threads];
    for event in trace.events(EVENT) {
        let fields = &event["fields"];
        let expected = &mut next[(fields["fd"].as_i64().unwrap() - i64::from(FIRST_FD)) as usize];
        assert_eq!((&fields["offset"], &fields["whence"]), (&(*expected).into(), &0.into()));
        assert_eq!(event["comm"], "workload");
        *expected += 1;
    }
    assert_eq!(next, vec![count; threads]);
    assert!(!trace.events(timer).is_empty(), "no timer fired");
}

#[test]
fn a_lone_event_appears_while_everything_else_is_idle() {
    let mut target = workload("lseek --count 1 --wait --linger").start().ready();
    let mut agent =
        tripline(&format!("trace --format json -e {EVENT} -p {}", target.pid())).start().armed();
    target.send_line();
    agent.wait_for_stdout(r#""offset":0"#);
    target.finish().success();
    assert_eq!(agent.finish().trace().events(EVENT).len(), 1);
}

#[test]
fn a_tiny_queue_changes_nothing() {
    let workload = "workload lseek --count 3000 --threads 2";
    let command = format!("trace --format json --queue-size 1M -m 1M -e {EVENT} -- {workload}");
    assert_eq!(tripline(&command).run().trace().events(EVENT).len(), 6000);
}

#[test]
fn queue_diagnostics_show_flushes_and_then_events() {
    let run = |option| {
        tripline(&format!("trace {option} -e {EVENT} -- workload lseek --count 3 --rate 20"))
            .run()
            .success()
    };
    assert!(!run("").stderr.contains("ordered_events"));
    let flushes = run("--queue-debug")
        .says("alloc size 131072B, max 33554432B\n")
        .says("ordered_events_flush ROUND, nr_events ")
        .says("] watermark, held by cpu ")
        .says("ordered_events_flush FINAL, nr_events ");
    assert!(!flushes.stderr.contains("queue_event"));
    assert_eq!(run("--queue-debug=2").stderr.matches("queue_event").count(), 3);
}

#[test]
fn the_programs_speak_under_v() {
    let command = format!("trace -v -e {EVENT} -- workload lseek --count 1 --threads 2");
    tripline(&command).run().success().says("ebpf: following new task ");
}
