//! `-vv` against a current perf's.

use tripline_tests::{Run, perf, tripline};

/// Each attribute, and the shape of its call's result.
fn dumps(stderr: &str) -> Vec<String> {
    let dumps = stderr.split("perf_event_attr:\n").skip(1).map(|dump| {
        let (attribute, rest) = dump.split_once("sys_perf_event_open: pid ").unwrap();
        // Only perf sets `sample_type` on a counter.
        let fields = attribute.lines().filter(|line| !line.contains("sample_type"));
        let call = rest.lines().next().unwrap().replace(|c: char| c.is_ascii_digit(), "");
        fields.chain([call.as_str()]).collect::<Vec<_>>().join("\n")
    });
    dumps.collect()
}

#[test]
fn every_kind_of_event_is_printed_as_perf_prints_it_on_host() {
    let events = [
        "faults:u",
        "cycles:k",
        "branch-load-misses",
        "L1-dcache-stores:u",
        "msr/tsc/",
        "mem:0x1000/8:w",
    ];
    for event in events {
        let line = format!("stat -vv -e {event} -- true");
        let (ours, theirs) =
            (dumps(&tripline(&line).run().stderr), dumps(&perf(&line).run().stderr));
        assert_eq!(ours[0], theirs[0], "{event}");
    }
}

#[test]
fn tracepoints_raw_events_and_failures_are_printed() {
    let run =
        tripline("stat -vv -e sched:sched_switch,r101,software/config=99/ -- true").run().success();
    run.says("  type                             2 (PERF_TYPE_TRACEPOINT)\n")
        .says(" (sched:sched_switch)\n")
        .says("  config                           0x101\n")
        .says("  group_fd -1  flags 0x8\nsys_perf_event_open failed, error -2\n");
}
