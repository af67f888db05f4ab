//! A recording gives back what was captured, and every intact part after a mishap.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tripline_tests::lseek::{EVENT, WATCH};
use tripline_tests::{Run, Running, Signal, Stream, tripline_path, wait_until, workload};

use super::Desk;

/// Starts `record` on a waiting process, and returns once it is armed.
pub fn attach(desk: &Desk, options: &str, target: &Running) -> Running {
    let mut record = desk.tripline(&format!("record {options} -p {}", target.pid())).start();
    record.wait_for_stderr("recording");
    record
}

/// Leaves in `a.tl` 20,000 hits, most of them lost.
pub fn record_with_loss(desk: &Desk) -> Stream {
    let mut target = workload("lseek --count 20000 --wait --linger").start().ready();
    let record = attach(desk, &format!("-o a.tl -m 64K -e {EVENT}"), &target);
    record.signal(Signal::STOP);
    target.send_line();
    target.wait_for_stderr("done");
    record.signal(Signal::CONT);
    record.interrupt().success();
    desk.report("a.tl")
}

#[test]
fn anyone_anywhere_gets_the_events_and_the_counts() {
    let desk = Desk::new();
    let capture = format!("-e {EVENT} -e {WATCH} -- workload lseek --count 500 --write --hop");
    desk.run(&format!("record -o a.tl {capture}")).success().says("1000 events");
    assert_eq!(fs::metadata(desk.path("a.tl")).unwrap().permissions().mode() & 0o777, 0o600);

    let stream = desk.report("a.tl");
    assert!(stream.integers(EVENT, "offset").into_iter().eq(0..500));
    assert!(stream.integers(WATCH, "new").into_iter().eq(1..=500));

    // All but when and where things happened is the same from one run to the next.
    let live = desk.run(&format!("trace --format json {capture}")).trace();
    let essence = |stream: &Stream| {
        let mut lines = stream.lines.clone();
        for line in lines.iter_mut().filter(|line| line["type"] == "event") {
            for key in ["/ts", "/time", "/cpu", "/pid", "/tid", "/stack/0/ip"] {
                line.pointer_mut(key).map(serde_json::Value::take);
            }
        }
        lines
    };
    assert_eq!(essence(&stream), essence(&live));

    // The checkout may be out of that user's reach, so it runs a copy.
    fs::set_permissions(desk.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    Command::new("cp").arg(tripline_path()).arg(desk.path("tripline")).run().success();
    let mut unprivileged = Command::new(desk.path("tripline"));
    unprivileged.args(["report", "-", "--format", "json"]);
    let output = unprivileged.uid(65534).stdin(fs::File::open(desk.path("a.tl")).unwrap()).output();
    assert_eq!(
        Stream::checked(str::from_utf8(&output.unwrap().stdout).unwrap()).lines,
        stream.lines
    );
}

#[test]
fn a_narrowed_report_keeps_its_counts() {
    let desk = Desk::new();
    let events = format!("-e syscalls:sys_exit_lseek -e {EVENT} --filter 'offset >= 10'");
    desk.run(&format!("record -o a.tl {events} -- workload lseek --count 100 --threads 2 --hop"))
        .success();
    let all = desk.report("a.tl");
    let seeks = all.events(EVENT);
    let check = |options: &str, keep: &dyn Fn(&serde_json::Value) -> bool, hits: Option<u64>| {
        let stream = desk.report(&format!("a.tl -e {EVENT} {options}"));
        let expected: Vec<_> = seeks.iter().copied().filter(|event| keep(event)).collect();
        assert_eq!(stream.of_type("event"), expected, "{options}");
        assert_eq!(stream.counts(EVENT)["hits"], hits.unwrap_or(expected.len() as u64));
    };
    let (pid, cpu) = (&seeks[0]["pid"], &seeks[0]["cpu"]);
    check(&format!("-p {pid}"), &|_| true, Some(200));
    check(&format!("-t {pid}"), &|event| event["tid"] == *pid, Some(200));
    check(&format!("-C {cpu}"), &|event| event["cpu"] == *cpu, Some(200));
    check("--filter 'fd == 1001'", &|event| event["fields"]["fd"] == 1001, Some(200));
    let (from, to) = (seeks[20]["ts"].as_u64().unwrap(), seeks[40]["ts"].as_u64().unwrap());
    let within = |event: &serde_json::Value| (from..=to).contains(&event["ts"].as_u64().unwrap());
    check(&format!("--time {from}ns,{to}ns"), &within, None);
    check(&format!("--time {},{}", seeks[20]["time"], seeks[40]["time"]), &within, None);

    let global = desk.report("a.tl --filter 'offset == 50'");
    assert_eq!(
        (global.events(EVENT).len(), global.events("syscalls:sys_exit_lseek").len()),
        (2, 200)
    );
    desk.run("report a.tl -e syscalls:sys_enter_lsek").exits_with(2).says(EVENT);
    desk.run(&format!("report a.tl -e {EVENT} --filter 'ofset == 1'")).exits_with(2).says("offset");
}

#[test]
fn loss_is_recorded() {
    let desk = Desk::new();
    let stream = record_with_loss(&desk);
    assert!(stream.lost(EVENT) > 0);
    assert_eq!(stream.counts(EVENT)["hits"], 20000);
    desk.run("report a.tl --fail-on-loss").exits_with(1);
}

#[test]
fn a_killed_recorder_leaves_what_it_had() {
    let desk = Desk::new();
    let mut target = workload("lseek --count 3 --wait --linger").start().ready();
    let record = attach(&desk, &format!("-o a.tl -e {EVENT}"), &target);
    target.send_line();
    let report = || desk.run("report a.tl --format json").exits_with(1).says("cut short");
    wait_until("the events are in the file", || {
        Stream::parse(&report().stdout).events(EVENT).len() == 3
    });
    record.signal(Signal::KILL);
    record.finish();
    assert_eq!(Stream::checked(&report().stdout).integers(EVENT, "offset"), [0, 1, 2]);
}

#[test]
fn a_damaged_part_is_skipped_marked_and_counted() {
    let desk = Desk::new();
    desk.run(&format!("record -o a.tl -m 16M -e {EVENT} -- workload lseek --count 70000"))
        .success();
    let mut file = fs::read(desk.path("a.tl")).unwrap();
    let middle = file.len() / 2;
    file[middle] ^= 1;
    fs::write(desk.path("a.tl"), file).unwrap();

    let report = desk.run("report a.tl --format json --filter 'offset == 0 || offset == 69999'");
    let stream = Stream::checked(&report.exits_with(1).says("are damaged").stdout);
    assert_eq!(stream.integers(EVENT, "offset"), [0, 69999]);
    assert_eq!(stream.gaps(EVENT)[0]["cause"], "damaged");
    assert_eq!(stream.counts(EVENT)["hits"], 70000);
}

#[test]
fn a_recording_is_never_destroyed_unasked() {
    let desk = Desk::new();
    let record = format!("-o a.tl -e {EVENT} -- workload lseek --count 1");
    desk.run(&format!("record {record}")).success();
    let first = fs::read(desk.path("a.tl")).unwrap();
    let refused = desk.run(&format!("record {record}")).exits_with(125).says("--force");
    assert!(!refused.stderr.contains("elapsed"), "the command ran");
    desk.run(&format!("trace {record}")).exits_with(125).says("is a recording");
    desk.run("report a.tl -o a.tl").exits_with(2);
    desk.run("record --force -o a.tl -e no:such_event -- true").exits_with(125);
    assert_eq!(fs::read(desk.path("a.tl")).unwrap(), first);
    desk.run(&format!("record --force {record}")).success();
    assert_ne!(fs::read(desk.path("a.tl")).unwrap(), first);
}

#[test]
fn a_full_disk_is_an_error_and_keeps_what_fitted_on_host() {
    let desk = Desk::new();
    let record = desk.tripline(&format!(
        "record -o small/a.tl -m 32M -e {EVENT} -- workload lseek --count 300000 --stamp"
    ));
    let script =
        r#"mkdir small; mount -t tmpfs -o size=128k none small; "$@"; echo $?; cp small/a.tl ."#;
    let mut confined = Command::new("unshare");
    confined.args(["--mount", "sh", "-c", script, "sh"]).arg(record.get_program());
    confined.args(record.get_args()).current_dir(desk.path(""));
    assert_eq!(confined.run().says("No space left").stdout, "125\n");

    let report = desk.run("report a.tl --format json -p 1").exits_with(1).says("cut short");
    assert!(Stream::checked(&report.stdout).counts(EVENT)["hits"].as_u64() > Some(0));
}
