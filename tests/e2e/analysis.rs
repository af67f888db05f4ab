//! Spans and summaries.

use serde_json::Value;
use tripline_tests::{Run, Signal, Stream, fixture, lseek, tripline, workload};

const MILLISECOND: u64 = 1_000_000;

fn traced(arguments: &str) -> Stream {
    let stream = Stream::parse(
        &tripline(&format!("trace --format json {arguments}")).run().success().stdout,
    );
    stream.assert_ordered();
    stream
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// The words of the first line that ends with `label`.
fn row<'a>(text: &'a str, label: &str) -> Vec<&'a str> {
    let line = text.lines().find(|line| line.ends_with(label));
    line.unwrap_or_else(|| panic!("no row {label} in\n{text}")).split_whitespace().collect()
}

#[test]
fn a_system_call_pairs_by_itself() {
    let stream = traced("--span syscalls:lseek -- workload lseek --count 500 --threads 3 --hop");
    let spans = stream.of_type("span");
    assert_eq!((spans.len(), stream.of_type("event").len()), (1500, 0), "{}", stream.summary());
    for span in spans {
        assert_eq!((&span["span"], &span["end"]["ret"]), (&"syscalls:lseek".into(), &(-9).into()));
        assert_eq!(span["end_names"]["ret"], "EBADF");
    }
    assert_eq!(stream.summary()["spans"]["syscalls:lseek"]["emitted"], 1500);
}

#[test]
fn a_call_reads_as_one_line() {
    let text =
        tripline("trace --span 'syscalls:*' -- cat /no/such/file").run().exits_with(1).stdout;
    let call = r#"syscalls:openat(dfd=-100, filename="/no/such/file", flags=O_RDONLY, mode=0) = -2 (ENOENT)"#;
    assert!(text.contains(call), "{text}");
}

#[test]
fn a_filter_on_one_end_selects_whole_calls() {
    for (filter, spans) in [("offset < 7", 7), ("ret == -9", 20), ("ret == 0", 0)] {
        let filters = format!("--filter '{filter}' --filter 'comm == workload'");
        let stream =
            traced(&format!("--span syscalls:lseek {filters} -- workload lseek --count 20"));
        assert_eq!(stream.of_type("span").len(), spans, "{filter}");
    }
}

#[test]
fn min_keeps_the_slow_ones() {
    let stream = traced("--span syscalls:clock_nanosleep --min 50ms -- workload nap 1 60 1 70");
    let durations = Vec::from_iter(stream.of_type("span").iter().map(|it| number(&it["duration"])));
    // A loaded machine can stretch a short sleep, but nothing shortens a long one.
    assert!(durations.iter().all(|&it| it >= 50 * MILLISECOND), "{durations:?}");
    assert!(durations.len() >= 2 && durations[durations.len() - 1] >= 70 * MILLISECOND);
    let counts = &stream.summary()["spans"]["syscalls:clock_nanosleep"];
    assert_eq!(number(&counts["emitted"]) + number(&counts["filtered"]), 4);
}

#[test]
fn a_key_pairs_events_of_different_tasks() {
    let span = "sched:sched_waking(pid)..sched:sched_switch(next_pid)";
    let stream = traced(&format!("--span '{span}' -- workload nap 20 20 20 20 20"));
    let spans = stream.of_type("span");
    assert!(spans.iter().all(|it| it["start"]["pid"] == it["end"]["next_pid"]));
    assert!(spans.iter().all(|it| it["tid"] == it["start"]["pid"]));
    assert!(spans.iter().any(|it| it["comm"] == "workload"));
}

#[test]
fn an_interrupt_pairs_by_itself() {
    let stream = traced("--span irq:softirq -- workload assorted");
    let spans = stream.of_type("span");
    assert!(spans.iter().all(|it| it["start"]["vec"] == it["end"]["vec"]));
    assert!(spans.iter().any(|it| it["start_names"]["vec"] == "NET_RX"));
}

#[test]
fn a_recursive_function_pairs_each_call_with_its_own_return() {
    let program = fixture("countdown");
    let stream = traced(&format!("--span uprobe:{0}:countdown -- {0}", program.display()));
    let calls = stream
        .of_type("span")
        .into_iter()
        .map(|it| [&it["start"]["arg0"], &it["end"]["retval"]].map(number));
    assert_eq!(Vec::from_iter(calls), [[0, 0], [1, 1], [2, 2], [3, 3], [4, 4]]);
}

#[test]
fn a_summary_on_host_ranks_writers_by_source_line() {
    let line =
        format!("trace -e mem:total:w --format summary -- {}", fixture("countdown").display());
    let text = tripline(&line).run().success().stdout;
    let writers = text.lines().filter_map(|line| {
        let (count, _) = line.trim_start().split_once(' ')?;
        Some((count, line.split_once("countdown.c:")?.1.split(' ').next()?))
    });
    assert_eq!(Vec::from_iter(writers), [("5", "7"), ("1", "14")], "{text}");
}

#[test]
fn no_span_straddles_a_gap() {
    let mut target = workload("lseek --count 20000 --wait --linger").start().ready();
    // Each call's span ends at the next call, so a wrong pair shows as a jump in the offset.
    let (event, pid) = (lseek::EVENT, target.pid());
    let line = format!("trace --format json -m 64K -p {pid} --span '{event}..{event}'");
    let agent = tripline(&line).start().armed();
    agent.signal(Signal::STOP);
    target.send_line();
    target.wait_for_stderr("workload: done");
    agent.signal(Signal::CONT);
    let stream = Stream::parse(&agent.interrupt().success().stdout);

    let (spans, counts) =
        (stream.of_type("span"), &stream.summary()["spans"][format!("{event}..{event}")]);
    assert!(stream.lost(event) > 0 && number(&counts["discarded"]) > 0 && !spans.is_empty());
    assert!(
        spans.iter().all(|it| number(&it["start"]["offset"]) + 1 == number(&it["end"]["offset"]))
    );
}

#[test]
fn a_summary_counts_by_field_and_gives_percentiles() {
    let line = format!(
        "trace -e {} --by fd --hist offset -- workload lseek --count 200 --threads 2",
        lseek::EVENT
    );
    let text = tripline(&line).run().success().stdout;
    assert!(text.starts_with("400 events, "), "{text}");
    assert_eq!([row(&text, " 1001")[0], row(&text, " 1001")[2]], ["200", "50.0%"]);
    let offsets = &text[text.find("offset:").unwrap()..];
    // The count, total, mean, least, four percentiles and greatest of 0 to 199.
    assert_eq!(
        row(offsets, " 1000")[..9],
        ["200", "19900", "99.5", "0", "99", "179", "197", "199", "199"]
    );
}

#[test]
fn a_summary_counts_spans_and_processes() {
    let line = "trace --span syscalls:lseek --format summary -- workload lseek --count 300";
    let text = tripline(line).run().success().stdout;
    assert_eq!([row(&text, "syscalls:lseek")[0], row(&text, "workload")[0]], ["300", "300"]);
    assert!(text.contains("duration of syscalls:lseek:"), "{text}");
}

#[test]
fn a_bad_span_or_group_is_refused_before_the_command_runs() {
    let directory = tempfile::tempdir().unwrap();
    let ran = directory.path().join("ran");
    for (arguments, says) in [
        ("--span 'sched:sched_waking(nope)..sched:sched_switch(next_pid)'", "has no field nope"),
        ("--span 'sched:sched_waking(comm)..sched:sched_switch(next_pid)'", "a number with text"),
        ("-e sched:sched_switch --by nope", "no event has a field nope"),
        ("-e sched:sched_switch --hist next_comm", "needs a number"),
    ] {
        tripline(&format!("trace {arguments} -- touch {}", ran.display()))
            .run()
            .exits_with(2)
            .says(says);
    }
    assert!(!ran.exists());
}
