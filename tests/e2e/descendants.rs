//! A scope holds a whole tree of processes, whatever its shape: see `tests/fixtures/family.c`.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tripline_tests::lseek::EVENT;
use tripline_tests::{
    Run, Running, Signal, Stream, fixture, tripline, tripline_path, wait_until, workload,
};

const WATCH: &str = "mem:counter:w";
const FAULTS: &str = "page-faults";
const WAITING: &str = "waiting for children that outlived their parent";

fn family(shape: &str) -> Running {
    Command::new(fixture("family")).arg(shape).start().ready()
}

fn launch(line: &str) -> Running {
    tripline(&format!("{line} -- {} daemon", fixture("family").display())).start()
}

fn trace(target: &Running, options: &str) -> Running {
    tripline(&format!("trace --format json -p {} {options}", target.pid())).start().armed()
}

fn stat(target: &Running, options: &str) -> Running {
    let mut agent =
        tripline(&format!("stat -v --format json -p {} {options}", target.pid())).start();
    agent.wait_for_stderr("counting\n");
    agent
}

fn counts(stdout: &str) -> Vec<u64> {
    let value = |line| serde_json::from_str::<Value>(line).unwrap()["value"].as_u64().unwrap();
    stdout.lines().map(value).collect()
}

/// The events with a frame in the fixture's `work`.
fn in_work<'a>(trace: &'a Stream, event: &str) -> Vec<&'a Value> {
    let is_in_work = |it: &&Value| it.to_string().contains(r#""symbol":"work""#);
    trace.events(event).into_iter().filter(is_in_work).collect()
}

/// Attaches every kind of event, and expects each to see every worker once.
fn assert_all_work_is_seen(shape: &str, workers: usize) {
    let target = family(shape);
    let probe = format!("uprobe:{}:work/name=probe/", fixture("family").display());
    let tracer =
        trace(&target, &format!("-g -e {EVENT},{WATCH},{FAULTS}/period=1,name={FAULTS}/,{probe}"));
    let counter = stat(&target, &format!("-e {EVENT},{FAULTS}"));
    target.finish().success();
    let (traced, counted) = (tracer.finish(), counter.finish().success());
    assert!(
        ![&traced, &counted].iter().any(|it| it.stderr.contains("warning")),
        "{}{}",
        traced.stderr,
        counted.stderr
    );
    let (trace, counts) = (traced.trace(), counts(&counted.stdout));
    for event in [EVENT, WATCH, "probe"] {
        let tids = BTreeSet::from_iter(trace.events(event).iter().map(|it| it["tid"].as_u64()));
        assert_eq!((trace.events(event).len(), tids.len()), (workers, workers), "{event}");
    }
    assert_eq!(in_work(&trace, WATCH).len(), workers);
    let faults = in_work(&trace, FAULTS).len();
    assert!((50 * workers..100 * workers).contains(&faults), "{faults}");
    assert!(counts[0] == workers as u64 && counts[1] >= faults as u64, "{counts:?}");

    // Apart, since QEMU reports a hit to only one watch on an address.
    let target = family(shape);
    let counter = stat(&target, &format!("-e {WATCH}"));
    target.finish().success();
    assert_eq!(self::counts(&counter.finish().success().stdout), [workers as u64]);
}

#[test]
fn workers_that_exist_already_are_in_scope() {
    assert_all_work_is_seen("prefork", 3);
}

#[test]
fn a_process_whose_main_thread_has_exited_is_whole() {
    assert_all_work_is_seen("main-exits", 1);
}

#[test]
fn threads_that_start_during_the_attach_are_seen_once_on_host() {
    assert_all_work_is_seen("churn", 20);
}

#[test]
fn no_inherit_leaves_existing_workers_out() {
    let (target, options) = (family("prefork"), format!("--no-inherit -e {EVENT}"));
    let (tracer, counter) = (trace(&target, &options), stat(&target, &options));
    target.finish().success();
    assert_eq!(tracer.finish().trace().events(EVENT).len(), 0);
    assert_eq!(counts(&counter.finish().success().stdout), [0]);
}

#[test]
fn a_shell_is_traced_without_the_agent_and_the_readers_of_its_output() {
    let agent = "\"$0\" trace --format json -e syscalls:sys_enter_write -p $$ -- sleep 0.2";
    let script = format!("{agent} | cat; true");
    let finished = Command::new("sh").args(["-c", &script]).arg(tripline_path()).run();
    let trace = finished.says("not tracing what reads this output: cat").trace();
    assert_eq!(trace.of_type("event").len(), 0, "{:?}", trace.lines);
}

#[test]
fn a_daemon_is_followed_to_its_end_and_the_status_is_the_commands() {
    let mut tracer = launch(&format!("trace --format json -e {EVENT},{WATCH}"));
    let mut counter = launch(&format!("stat --format json -e {EVENT},{WATCH}"));
    tracer.wait_for_stderr(WAITING);
    counter.wait_for_stderr(WAITING);
    let trace = Stream::checked(&tracer.finish().exits_with(3).stdout);
    assert_eq!([EVENT, WATCH].map(|it| trace.events(it).len()), [1, 1]);
    assert_eq!(counts(&counter.finish().exits_with(3).stdout), [1, 1]);
}

#[test]
fn a_process_that_daemonises_later_is_followed() {
    let (mut target, options) = (family("later-daemon"), format!("-e {EVENT}"));
    let (mut tracer, mut counter) = (trace(&target, &options), stat(&target, &options));
    target.send_line();
    tracer.wait_for_stderr(WAITING);
    counter.wait_for_stderr(WAITING);
    target.finish().exits_with(3);
    assert_eq!(tracer.finish().trace().events(EVENT).len(), 1);
    assert_eq!(counts(&counter.finish().success().stdout), [1]);
}

#[test]
fn a_daemon_is_followed_in_a_pid_namespace() {
    let line = format!("-pf --mount-proc \"$0\" trace --format json -e {EVENT} -- \"$1\" daemon");
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec unshare {line}")]).arg(tripline_path()).arg(fixture("family"));
    let mut agent = shell.start();
    agent.wait_for_stderr(WAITING);
    assert_eq!(Stream::checked(&agent.finish().exits_with(3).stdout).events(EVENT).len(), 1);
}

#[test]
fn a_signal_or_no_wait_ends_the_trace_and_leaves_the_daemon_running() {
    for options in ["", "--no-wait"] {
        let line = format!(
            "trace --format json -e {EVENT} {options} -- sh -c 'sleep 100 & echo $! >&2; exit 3'"
        );
        let mut agent = tripline(&line).start();
        if options.is_empty() {
            agent.wait_for_stderr(WAITING);
            agent.signal(Signal::INT);
        }
        let finished = agent.finish().exits_with(3);
        Stream::checked(&finished.stdout);
        let daemon = finished.stderr.lines().find_map(|it| it.parse().ok()).unwrap();
        assert!(fs::read_link(format!("/proc/{daemon}/exe")).is_ok());
        kill_process(Pid::from_raw(daemon).unwrap(), Signal::KILL).unwrap();
    }
}

#[test]
fn a_scope_that_holds_nothing_says_why() {
    let target = workload("lseek --threads 2 --wait").start().ready();
    let mut tids = fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap().flatten();
    let tid = tids.nth(1).unwrap().file_name().into_string().unwrap();
    let zombie = Command::new("true").start();
    let state = format!("/proc/{}/stat", zombie.pid());
    wait_until("it has exited", || fs::read_to_string(&state).unwrap().contains(") Z "));
    for (command, gone) in [("trace", "has already exited"), ("stat", "no running process")] {
        let run =
            |pid: &str| tripline(&format!("{command} -e {EVENT} -p {pid}")).run().exits_with(1);
        run(&tid).says(&format!("use -t {tid}, or -p {}", target.pid()));
        run(&zombie.pid().to_string()).says(gone);
    }
    let line = format!("trace -e {EVENT} --unit no-such-unit -d 1ms");
    tripline(&line).run().success().says("no unit no-such-unit.service is running");
}
