//! Each export, as a reader that is not ours sees it.

use std::collections::HashMap;
use std::process::Command;

use serde_json::Value;
use tripline_tests::lseek::{EVENT, WATCH};
use tripline_tests::{Run, Stream, fixture, peer_path};

use super::replay::record_with_loss;
use super::{Desk, assert_same, samples};

fn record_calls(desk: &Desk, program: &str) {
    let events = format!("--call-graph dwarf -e {EVENT} -e syscalls:sys_exit_lseek");
    desk.run(&format!("record -o a.tl {events} -- '{program}' 7")).success();
}

fn perfetto(desk: &Desk, arguments: &str) -> Vec<Value> {
    desk.run(&format!("report a.tl --format perfetto -o a.pftrace {arguments}")).success();
    let mut python = Command::new(peer_path("python3"));
    python.args(["-c", include_str!("perfetto_to_json.py")]).arg(desk.path("a.pftrace"));
    Stream::parse(&python.run().success().stdout).lines
}

/// JSON holds protobuf's 64-bit numbers as strings.
fn number(value: &Value) -> i64 {
    value.as_i64().or_else(|| value.as_str()?.parse().ok()).unwrap_or_else(|| panic!("{value}"))
}

fn track_events<'a>(packets: &'a [Value], kind: &str) -> Vec<&'a Value> {
    packets.iter().filter(|packet| packet["track_event"]["type"] == kind).collect()
}

#[test]
fn perfetto_has_instants_counters_slices_and_cpu_tracks() {
    let desk = Desk::new();
    let events = format!("-e {EVENT} -e syscalls:sys_exit_lseek -e {WATCH} -e sched:sched_switch");
    desk.run(&format!("record -o a.tl {events} -- workload lseek --count 20 --write --rate 500"))
        .success();
    let (stream, packets) = (desk.report("a.tl"), perfetto(&desk, ""));

    let instants = track_events(&packets, "TYPE_INSTANT");
    let seeks = instants.iter().filter(|it| it["track_event"]["name"] == EVENT);
    let offset = |it: &Value| number(&it["track_event"]["debug_annotations"][1]["int_value"]);
    let seen: Vec<_> = seeks.map(|it| (number(&it["timestamp"]), offset(it))).collect();
    assert_eq!(
        seen,
        Vec::from_iter(stream.events(EVENT).iter().map(|it| number(&it["ts"])).zip(0..20))
    );

    let counters = track_events(&packets, "TYPE_COUNTER");
    assert!(counters.iter().map(|it| number(&it["track_event"]["counter_value"])).eq(1..=20));
    for event in instants.iter().chain(&counters) {
        let track = &event["track_event"]["track_uuid"];
        assert!(packets.iter().any(|packet| packet["track_descriptor"]["uuid"] == *track));
    }

    // Perfetto ends a CPU's slice only at a switch away from the task that began it.
    let (mut running, mut named) = (HashMap::new(), 0);
    for bundle in packets.iter().filter_map(|packet| packet.get("ftrace_events")) {
        let switch = &bundle["event"][0]["sched_switch"];
        let before = running.insert(number(&bundle["cpu"]), &switch["next_pid"]);
        assert!(before.is_none_or(|pid| *pid == switch["prev_pid"]));
        named += usize::from(switch["prev_comm"].is_string());
    }
    assert_eq!(named, stream.events("sched:sched_switch").len());

    let packets = perfetto(&desk, "--span syscalls:lseek");
    let ends = track_events(&packets, "TYPE_SLICE_END");
    let slices = track_events(&packets, "TYPE_SLICE_BEGIN").into_iter().zip(ends);
    let durations =
        slices.map(|(begin, end)| number(&end["timestamp"]) - number(&begin["timestamp"]));
    let spans = desk.run("report a.tl --format json --span syscalls:lseek").success().stdout;
    let spans = Stream::parse(&spans);
    assert_eq!(spans.of_type("span").len(), 20);
    assert!(durations.eq(spans.of_type("span").iter().map(|span| number(&span["duration"]))));
}

#[test]
fn gaps_show_in_perfetto_and_in_perf() {
    let desk = Desk::new();
    let lost = record_with_loss(&desk).lost(EVENT) as i64;
    let packets = perfetto(&desk, "");
    let gaps = track_events(&packets, "TYPE_SLICE_BEGIN");
    let count = |gap: &&Value| number(&gap["track_event"]["debug_annotations"][0]["uint_value"]);
    assert_eq!(gaps.iter().map(count).sum::<i64>(), lost);

    desk.run("report a.tl --format perf-data -o a.data").success().says("has gaps");
    let script = desk.perf("script --show-lost-events -i a.data").stdout;
    let counts = script.lines().filter_map(|line| line.split_once("PERF_RECORD_LOST lost "));
    assert_eq!(counts.map(|(_, count)| count.parse::<i64>().unwrap()).sum::<i64>(), lost);
}

#[test]
fn perf_shows_the_same_events_fields_and_stacks() {
    let desk = Desk::new();
    let events = format!("-e {EVENT} -e {WATCH} -e sched:sched_process_exec");
    desk.run(&format!("record -o a.tl {events} -- workload lseek --count 3 --write")).success();
    desk.run("report a.tl --format perf-data -o a.data").success();
    let script = desk.perf("script -i a.data").stdout;
    for expected in ["fd: 0x000003e8, offset: 0x00000002", "old=2 new=3", "/workload pid="] {
        assert!(script.contains(expected), "{script}");
    }

    let events = format!("--call-graph dwarf -e {EVENT} -e sched:sched_process_exit");
    let program = fixture("calls_lean");
    desk.run(&format!("record --force -o a.tl {events} -- {} 7", program.display())).success();
    desk.run("report a.tl --format perf-data -o a.data").success();
    assert_same(desk.perf_samples("a.data", true), samples(&desk.report("a.tl"), true));
    let report = desk.perf("report --stdio -i a.data");
    assert!(
        report.stdout.contains(&format!("Samples: 7  of event '{EVENT}'")),
        "{}",
        report.stdout
    );
    assert!(report.stdout.contains(" outer\n") && report.stderr.is_empty(), "{}", report.stderr);

    let objects = desk.perf("report --stdio -q -g none --sort dso -i a.data").stdout;
    let objects = Vec::from_iter(objects.split_whitespace());
    assert_eq!(objects, ["100.00%", "[kernel.kallsyms]"].repeat(2));
}

#[test]
fn folded_stacks_and_the_flame_graph_add_up_whatever_the_names() {
    let desk = Desk::new();
    std::fs::copy(fixture("calls"), desk.path("<b>;&\u{1}]]>")).unwrap();
    record_calls(&desk, "./<b>;&\u{1}]]>");

    let folded = desk.run(&format!("report a.tl -e {EVENT} --format folded")).success().stdout;
    let (stack, count) = folded.trim_end().rsplit_once(' ').unwrap();
    assert!(
        stack.starts_with(r"<b>:&\x01]]>;") && stack.contains(";main;outer;middle;folded;leaf;")
    );
    assert_eq!(count, "7");

    let timed = desk.run("report a.tl --span syscalls:lseek --format folded").success().stdout;
    let spans = Stream::parse(&desk.run("report a.tl --span syscalls:lseek --format json").stdout);
    let total: i64 = spans.of_type("span").iter().map(|span| number(&span["duration"])).sum();
    assert_eq!(timed, format!("{stack} {total}\n"));

    desk.run("report a.tl --format flamegraph -o a.svg").success();
    let mut xmllint = Command::new("xmllint");
    xmllint.args(["--xpath", "//*[local-name()='title']/text()"]).arg(desk.path("a.svg"));
    let titles = xmllint.run().success().stdout;
    for title in [
        "all (14 events, 100.00%)",
        r"&lt;b&gt;;&amp;\x01]]&gt; (7 events",
        "leaf (7 events, 50.00%)",
    ] {
        assert!(titles.contains(title), "{titles}");
    }
}
