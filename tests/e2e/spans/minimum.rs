//! Under `--min`, the kernel keeps short spans to itself.

use tripline_tests::{Run, tripline};

use super::{MILLISECOND, number, parse, program};

#[test]
fn a_short_span_never_reaches_a_ring_and_a_long_one_keeps_its_start() {
    let directory = tempfile::tempdir().unwrap();
    let command = format!("{} {}", program("noisy"), directory.path().display());
    for more in ["", "-g --with exe", "--rate-limit 20"] {
        let line =
            format!("trace --format json --span 'syscalls:*' --min 50ms {more} -- {command}");
        let stream = parse(&tripline(&line).run().success());
        let (spans, summary) = (stream.of_type("span"), stream.summary());
        let is_sleep = |span: &&&serde_json::Value| {
            span["span"] == "syscalls:clock_nanosleep" && span["end"]["ret"] == 0
        };
        let sleeps = Vec::from_iter(spans.iter().filter(is_sleep));
        assert_eq!(sleeps.len(), 10, "{summary}");
        for sleep in sleeps {
            assert!(
                number(&sleep["duration"]) >= 60 * MILLISECOND
                    && sleep["start"]["which_clock"] == 1
            );
            let is_in_main =
                |stack: &Vec<serde_json::Value>| stack.iter().any(|it| it["symbol"] == "main");
            let has_extras =
                sleep["stack"].as_array().is_some_and(is_in_main) && sleep["exe"].is_string();
            assert_eq!(has_extras, more.starts_with("-g"), "{sleep}");
        }
        let seeks = stream.counts("syscalls:sys_enter_lseek");
        assert_eq!([&seeks["hits"], &seeks["filtered"], &seeks["emitted"]], [1001, 1001, 0]);
        let counts = &summary["spans"]["syscalls:*"];
        let entries = summary["events"]
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| name.contains("enter"));
        let settled: u64 = counts.as_object().unwrap().values().map(number).sum();
        assert_eq!(
            settled,
            entries.map(|(_, counts)| number(&counts["hits"])).sum::<u64>(),
            "{counts}"
        );
    }
}

#[test]
fn a_held_call_whose_thread_is_killed_is_shown_then_or_at_the_end_on_host() {
    let script = "for pause in 3 0; do $0 nap 600000 & sleep 1; kill -9 $!; sleep $pause; done";
    let line = "trace --format json --span uprobe:libc:clock_nanosleep --min 1ms -- sh -c";
    let stream =
        parse(&tripline(line).arg(script).arg(tripline_tests::workload_path()).run().success());
    let killed = stream.of_type("unfinished");
    assert_eq!(killed.len(), 2, "{:?}", stream.lines);
    for call in killed {
        assert!(call["exited"] == true && number(&call["duration"]) < 2500 * MILLISECOND, "{call}");
    }
}

#[test]
fn a_start_that_is_still_held_is_shown_at_the_end() {
    let line =
        "trace --format json --span syscalls:clock_nanosleep --min 1ms -- workload nap 1 600000";
    let mut agent = tripline(line).start();
    agent.wait_for_stdout(r#""type":"span""#);
    let first = tripline_tests::Stream::parse(agent.stdout().lines().nth(1).unwrap());
    super::unfinished::wait_until_blocked(number(&first.lines[0]["pid"]) as u32);
    std::thread::sleep(std::time::Duration::from_millis(5));
    let stream = parse(&agent.interrupt());
    let [open] = stream.of_type("unfinished")[..] else { panic!("{:?}", stream.lines) };
    assert!(
        open["span"] == "syscalls:clock_nanosleep" && number(&open["duration"]) >= 5 * MILLISECOND
    );
}
