//! Return probes change nothing in a program, and see each return once.

use std::process::Command;

use serde_json::{Value, json};
use tripline_tests::guest::{self, Kernel};
use tripline_tests::{Run, Stream, fixture, tripline};

use super::run;
use crate::stacks::assert_calls;

/// Each span's first argument and its result.
fn calls(stream: &Stream) -> Value {
    let call = |it: &Value| json!([it["start"]["arg0"], it["end"]["retval"]]);
    stream.of_type("span").into_iter().map(call).collect()
}

#[test]
fn exceptions_longjmp_cancellation_and_fibers_pass_through() {
    let stream = run("returns", "--span uprobe:APP:call", "unwind").success().stdout;
    assert_eq!(calls(&Stream::parse(&stream)), json!([[4, 104], [10, 110], [11, 111], [12, 112]]));
}

#[test]
fn a_rust_panic_passes_through() {
    let probes = "-e uprobe:APP:measure/name=in/ -e uretprobe:APP:measure/name=out/";
    let stream = run("returns_rust", probes, "").trace();
    assert_eq!(stream.integers("out", "retval"), [5, 7]);
    // A string is a pointer and a length.
    assert_eq!(stream.integers("in", "arg1"), [2, 0, 3]);
    assert_eq!(stream.integers("in", "arg2"), [1, 1, 1]);
}

#[test]
fn a_stack_crosses_a_probed_function() {
    let probes = "-e uretprobe:APP:call/name=out/ -e uprobe:APP:leave/name=in/ --call-graph dwarf";
    let stream = run("returns", probes, "unwind").trace();
    assert_calls(stream.events("in")[0], &["leave", "call", "unwind", "main"]);
    assert_calls(stream.events("out")[0], &["call", "unwind", "main"]);
}

#[test]
fn tail_calls_return_once_and_their_callees_own_calls_do_not() {
    let probes = "-e uretprobe:APP:exits/name=exits,retval=s32/ \
                  -e uretprobe:APP:forward/name=forward,retval=s32/";
    for program in ["returns", "returns_stripped"] {
        let stream = run(program, probes, "tails").trace();
        assert_eq!(stream.integers("exits", "retval"), [5, 1011, 2020, 30, 6080, 2061, -1]);
        assert_eq!(stream.integers("forward", "retval"), [1001]);
        assert_eq!((stream.lost("exits"), stream.lost("forward")), (0, 0));
    }
}

#[test]
fn a_librarys_tail_call_is_seen_to_return_in_the_program() {
    let probes = "-e uretprobe:libc:strdup/name=out,retval=str/ \
                  -e uretprobe:APP:empty/name=end/ -e uprobe:APP:empty/name=start/";
    let stream = run("returns", probes, "tails").trace();
    let events = stream.of_type("event");
    let seen: Value = events.iter().map(|it| json!([it["event"], it["fields"]])).collect();
    assert_eq!(seen, json!([["start", {}], ["end", {}], ["out", {"retval": "copied"}]]));
}

#[test]
fn a_return_to_an_unknown_caller_is_counted_as_lost_until_that_is_probed() {
    let mut target = Command::new(fixture("returns")).arg("callback").start().ready();
    let probe = format!("uretprobe:{}:callback/name=it/", fixture("returns").display());
    let line = format!("trace --format json -e {probe} -p {}", target.pid());
    let mut agent = tripline(&line).start().armed();
    let mut calls = 0;
    agent.wait_for("a return", |agent| {
        target.send_line();
        target.wait_for_stdout(&format!("called {calls}\n"));
        calls += 1;
        agent.stdout().contains("\"retval\":")
    });
    let stream = agent.interrupt().trace();
    let lost = stream.counts("it")["lost"]["unobservable"].as_i64().unwrap();
    // Each round has a second call, which throws. It is lost too until the caller is probed.
    assert_eq!(
        stream.integers("it", "retval"),
        Vec::from_iter(2000 + (lost + 1) / 2..2000 + calls)
    );
}

#[test]
fn data_is_never_probed_and_every_path_to_a_return_is() {
    let probes = "-e uretprobe:APP:limit/name=limit/ -e uretprobe:APP:catcher/name=catcher/ \
                  -e uretprobe:APP:twice/name=twice/ --span uprobe:APP:ping";
    let stream =
        Stream::parse(&run("returns", probes, "strays").success().says("may be data").stdout);
    assert_eq!(stream.integers("limit", "retval"), [0xc350]);
    assert_eq!(stream.integers("catcher", "retval"), [5, 2001]);
    assert_eq!(stream.integers("twice", "retval"), [1002]);
    assert_eq!(calls(&stream), json!([[3, 42]]));
}

#[test]
fn both_pairers_pair_fibers_that_share_a_stack_or_discard_them_on_host() {
    for min in ["", "--min 1ns"] {
        let output = run("returns", &format!("--span uprobe:APP:handle {min}"), "strays");
        let stream = Stream::parse(&output.success().stdout);
        // The first two calls had been replaced before any return showed that the stack is shared.
        assert_eq!(calls(&stream), json!([[2, 102], [3, 103], [4, 104], [5, 105]]), "{min}");
        let spans = stream.summary()["spans"].to_string();
        assert!(
            spans.contains(r#""discarded":2"#) && spans.contains(r#""unfinished":0"#),
            "{spans}"
        );
        let output = run("returns", &format!("--span uprobe:APP:ping {min}"), "strays");
        assert_eq!(calls(&Stream::parse(&output.success().stdout)), json!([[3, 42]]), "{min}");
    }
}

#[test]
fn the_kernels_return_probe_pairs_when_it_is_asked_for() {
    let stream = run("returns", "--span uprobe:APP:other/return=kernel/", "tails");
    let calls = calls(&Stream::parse(&stream.success().stdout));
    assert_eq!(
        calls.as_array().unwrap()[..3],
        [json!([0, 2000]), json!([1, 2001]), json!([20, 2020])]
    );
}

#[test]
fn stat_counts_returns_without_harm() {
    let app = fixture("returns").display().to_string();
    let line = format!("stat -x, --no-inherit -e uretprobe:{app}:call -- {app} unwind");
    let counted = tripline(&line).run().success();
    assert!((counted.stdout + &counted.stderr).lines().any(|it| it.starts_with("4,")));
}

#[test]
fn a_kretprobe_follows_many_sleeping_calls_in_a_guest() {
    guest::on(&[Kernel::V5_10, Kernel::V7_3], || {
        let script = "for i in $(seq 24); do sleep 999 & p=\"$p $!\"; done; read _; kill $p; wait";
        let events = "--span kprobe:hrtimer_nanosleep -e syscalls:sys_enter_*nanosleep";
        let mut agent =
            tripline(&format!("trace --format json {events} -- sh -c '{script}'")).start();
        agent.wait_for("all sleep", |it| it.stdout().matches(r#""type":"event""#).count() >= 24);
        agent.send_line();
        let stream = Stream::parse(&agent.finish().success().stdout);
        assert_eq!(calls(&stream).as_array().unwrap().len(), 24);
    });
}
