//! Files from `perf record`, with `perf script` as the oracle.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use tripline_tests::lseek::EVENT;
use tripline_tests::{Stream, fixture};

use super::{Desk, assert_same, samples};

const RECORD: &str = "record -q -B -N --no-bpf-event";

#[test]
fn plain_compressed_and_piped_files_read_as_in_perf_script() {
    let desk = Desk::new();
    let capture = format!("-e {EVENT} -e sched:sched_switch -- workload lseek --count 3000 --hop");
    for options in ["-o in.data", "-z -o in.data", "-o -", "-z -k mono -o -"] {
        let piped = desk.perf(&format!("{RECORD} -m 4M {options} {capture}")).stdout_bytes;
        if !piped.is_empty() {
            fs::write(desk.path("in.data"), piped).unwrap();
        }
        let stream = desk.report("in.data");
        assert!(stream.integers(EVENT, "offset").into_iter().eq(0..3000), "{options}");
        assert_eq!(stream.events(EVENT)[0]["time"].is_string(), options.contains("-k"));
        assert_same(desk.perf_samples("in.data", false), samples(&stream, false));
    }

    let mut report = desk.tripline("report - --format json -o out.json");
    let mut report = report.stdin(Stdio::piped()).spawn().unwrap();
    report.stdin.take().unwrap().write_all(&fs::read(desk.path("in.data")).unwrap()).unwrap();
    assert!(report.wait().unwrap().success());
    let from_pipe = Stream::checked(&fs::read_to_string(desk.path("out.json")).unwrap());
    assert_eq!(from_pipe.lines, desk.report("in.data").lines);

    let narrowed = desk.report(&format!("in.data -e {EVENT} --filter 'offset < 5'"));
    assert_eq!(narrowed.counts(EVENT)["filtered"], 2995);
    desk.run("report in.data --queue-debug").success().says("ordered_events_flush FINAL");
}

#[test]
fn stacks_read_as_in_perf_script() {
    let desk = Desk::new();
    for (options, program, mode, innermost) in [
        ("-g -e cpu-clock", "calls", "spin", "spin"),
        ("--call-graph dwarf -m 4M -e syscalls:sys_enter_lseek", "calls_lean", "20", "leaf"),
    ] {
        desk.perf(&format!(
            "{RECORD} {options} -o in.data -- {} {mode}",
            fixture(program).display()
        ));
        let ours = samples(&desk.report("in.data"), true);
        assert!(ours.iter().any(|sample| sample.stack.iter().any(|name| name == innermost)));
        assert_same(desk.perf_samples("in.data", true), ours);
    }
}

#[test]
fn what_perf_lost_is_in_the_counts() {
    let desk = Desk::new();
    let flood = "sh -c 'kill -STOP $PPID; $0 lseek --count 5000; kill -CONT $PPID' workload";
    desk.perf(&format!("{RECORD} -m 4 -e {EVENT} -o in.data -- {flood}"));
    let stream = desk.report("in.data");
    assert!(stream.lost(EVENT) > 0);
    // The kernel's count includes the side-band records that it lost.
    assert!((5000..5010).contains(&stream.counts(EVENT)["hits"].as_u64().unwrap()));
}

#[test]
fn a_cut_or_mangled_file_never_crashes_the_report() {
    let desk = Desk::new();
    let capture = format!("-g -e {EVENT} -e cpu-clock -- workload lseek --count 200");
    let piped = desk.perf(&format!("{RECORD} -o - {capture}")).stdout_bytes;
    fs::write(desk.path("cut.data"), &piped[..piped.len() - 5001]).unwrap();
    let cut = desk.run("report cut.data --format json").exits_with(1).says("cut short");
    assert!(!Stream::checked(&cut.stdout).events(EVENT).is_empty());

    desk.perf(&format!(
        "{RECORD} -o in.data {}",
        capture.replace("-g", "").replace("cpu-clock", "sched:sched_switch")
    ));
    let whole = fs::read(desk.path("in.data")).unwrap();
    let mut state = 1u64;
    for _ in 0..60 {
        let mut mangled = whole.clone();
        for _ in 0..20 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            mangled[(state >> 33) as usize % whole.len()] = (state >> 24) as u8;
        }
        fs::write(desk.path("bad.data"), mangled).unwrap();
        let run = desk.run("report bad.data");
        assert!(matches!(run.status.code(), Some(0 | 1)), "{}", run.stderr);
    }
}

#[test]
fn what_perf_did_not_record_is_not_taken_for_a_mismatch() {
    let desk = Desk::new();
    desk.perf(&format!("{RECORD} -c 1 -e page-faults -o in.data -- workload lseek --count 1"));
    let faults = desk.report("in.data").of_type("event").len();
    for narrowing in ["-C 0", "--filter 'cpu == 0'", "--filter 'uid == 0'"] {
        let stream = desk.report(&format!("in.data {narrowing}"));
        let undecided = stream.of_type("event").into_iter().filter(|it| it["undecided"] == true);
        assert!(faults > 0 && undecided.count() == faults, "{narrowing}");
        let summary = desk.run(&format!("report in.data {narrowing} --by uid")).success().stdout;
        let note = format!("<unreadable>\nUndecided: {faults} hits");
        assert!(summary.contains(&note), "{summary}");
    }
    desk.run("report in.data -p 1").success().says("no event is left");

    let group = "-e '{cpu-clock,page-faults}:S'";
    desk.perf(&format!("{RECORD} {group} -o in.data -- workload lseek --count 1"));
    desk.run("report in.data").success().says("was only counted");
}

#[test]
fn a_file_without_names_or_formats_is_read_or_told_why_not() {
    // Where a file's header has its attributes' offset, and the bits of the sections that it holds.
    const ATTRIBUTES: usize = 24;
    const SECTIONS: usize = 72;
    let desk = Desk::new();
    let without_sections = |event: &str| {
        desk.perf(&format!("{RECORD} -c 1 -e {event} -o in.data -- workload lseek --count 1"));
        let whole = fs::read(desk.path("in.data")).unwrap();
        let mut bare = whole.clone();
        bare[SECTIONS..][..32].fill(0);
        (whole, bare)
    };
    let report = |bytes: &[u8]| {
        fs::write(desk.path("edited.data"), bytes).unwrap();
        desk.run("report --format json edited.data")
    };
    let word = |bytes: &[u8], at: usize| usize::from_le_bytes(*bytes[at..].first_chunk().unwrap());

    let (_, mut file) = without_sections("page-faults");
    assert!(!report(&file).trace().events("page-faults").is_empty());
    let kind = word(&file, ATTRIBUTES);
    file[kind] = 0;
    assert!(!report(&file).trace().events("cache-references").is_empty());

    let (whole, mut file) = without_sections(EVENT);
    report(&file).exits_with(1).says("holds no readable format");
    file[SECTIONS + 16] = 2;
    report(&file).exits_with(1).says("from simpleperf");
    let records_end = word(&whole, 40) + word(&whole, 48);
    report(&whole[..records_end]).exits_with(1).says("cut short");
}
