//! The rate limit sheds noise, never the answer; and a histogram keeps its tail.

use std::process::Command;

use tempfile::TempDir;
use tripline_tests::service::{Service, Target, sum};
use tripline_tests::{Run, Signal, Stream, fixture, tripline, wait_until};

/// Well above the ten answers, and far below the thousand hits of noise.
const LIMIT: &str = "rate-limit = 20";

fn noisy(directory: &TempDir) -> String {
    format!("{} {}", fixture("noisy").display(), directory.path().display())
}

#[test]
fn paths_labels_slow_spans_and_triggers_are_exact_beside_noise() {
    let directory = TempDir::new().unwrap();
    let mut target = Target::start(&noisy(&directory));
    let (pid, secret) = (target.pid(), directory.path().join("secret").display().to_string());
    let (open, sleep) =
        ("event = 'syscalls:sys_enter_openat'", "span = 'syscalls:clock_nanosleep'");
    let trigger = "{ event = 'syscalls:sys_enter_lseek', trigger = 'offset == -7' }";
    let captures = [
        ("path", format!("{open}\npath = '{secret}'\njson = true")),
        ("label", format!("{open}\nby = 'filename'")),
        ("slow", format!("{sleep}\nmin = '50ms'\njson = true")),
        ("stored", format!("{sleep}\nmin = '50ms'\njson = true\nrecording = true")),
        ("ended", format!("{sleep}\nfilter = 'ret == 0'\njson = true")),
        ("flight", format!("event = {trigger}\nlast = '1h'\njson = true")),
    ];
    let config =
        captures.map(|(name, keys)| format!("[capture.{name}]\npid = {pid}\n{LIMIT}\n{keys}\n"));
    let mut service = Service::start(&config.concat());
    target.go();
    service.wait_for_metric("tripline_events_total capture=label filename=secret", |it| it == 10.0);
    wait_until("the snapshot is written", || !service.files(".snapshot.tl").is_empty());
    let metrics = service.metrics();
    assert_eq!(sum(&metrics, "tripline_events_total capture=label filename=noise"), 1000.0);
    assert_eq!(sum(&metrics, "tripline_span_duration_seconds_count capture=slow"), 1010.0);
    assert_eq!(
        sum(
            &metrics,
            "tripline_emitted_total capture=slow event=syscalls:sys_enter_clock_nanosleep"
        ),
        0.0
    );
    let seeks = |what: &str| sum(&metrics, &format!("tripline_{what}_total capture=flight"));
    assert!(seeks("lost") > 0.0 && seeks("lost") + seeks("emitted") == seeks("hits"), "{metrics}");

    let left = service.stop();
    let written = |name: &str| {
        let mut files = left.files(".jsonl");
        files.retain(|path| path.file_name().unwrap().to_string_lossy().starts_with(name));
        Stream::parse(&std::fs::read_to_string(&files[0]).unwrap())
    };
    let opened = written("path");
    let is_secret = |event: &&&serde_json::Value| event["fields"]["filename"] == "secret";
    assert_eq!(opened.of_type("event").iter().filter(is_secret).count(), 10);
    for name in ["slow", "stored"] {
        let stream = written(name);
        let spans = stream.of_type("span");
        assert_eq!(spans.iter().filter(|span| span["end"]["ret"] == 0).count(), 10, "{name}");
        let counts = &stream.summary()["spans"]["syscalls:clock_nanosleep"];
        assert_eq!(
            [&counts["emitted"], &counts["filtered"]],
            [spans.len(), 1010 - spans.len()],
            "{name}"
        );
    }
    assert_eq!(written("ended").of_type("span").len(), 10);
    assert_eq!(written("ended").counts("syscalls:sys_exit_clock_nanosleep")["emitted"], 10);
    let recording =
        left.files(".tl").into_iter().find(|it| it.to_string_lossy().contains("stored"));
    let slow = "report --format json --span syscalls:clock_nanosleep --filter 'ret == 0'";
    assert_eq!(
        Stream::parse(&tripline(slow).arg(recording.unwrap()).run().success().stdout)
            .of_type("span")
            .len(),
        10
    );
    let report = format!("report --format json {}", left.files(".snapshot.tl")[0].display());
    let window = Stream::parse(&tripline(&report).run().success().stdout);
    assert!(window.of_type("lost").is_empty());
    assert_eq!(
        window.integers("syscalls:sys_enter_lseek", "fd").iter().filter(|&&fd| fd == 1000).count(),
        1001
    );
}

#[test]
fn string_labels_and_filters_are_exact_while_the_agent_is_stopped() {
    let directory = TempDir::new().unwrap();
    let mut target = Target::start(&vec![noisy(&directory); 3].join(";"));
    let capture = |name: &str, keys: &str| {
        format!("[capture.{name}]\npid = {}\n{LIMIT}\n{keys}\n", target.pid())
    };
    let (open, rare) = ("syscalls:sys_enter_openat", "filename == \"secret\"");
    let config = capture("count", &format!("event = '{open}'\nby = 'filename'"))
        + &capture("span", "span = 'syscalls:openat'\nby = 'filename'\njson = true")
        + &capture("filter", &format!("event = {{ event = '{open}', filter = '{rare}' }}"));
    let mut service = Service::start(&config);
    assert_eq!(service.process.stderr().matches("metrics in the kernel").count(), 3);
    service.process.signal(Signal::STOP);
    target.go();
    service.process.signal(Signal::CONT);
    // Only the rare string has to wait for the agent, since its page is not mapped in.
    for (selector, count) in [
        ("events_total capture=count filename=noise", 3000.0),
        ("events_total capture=count filename=secret", 30.0),
        ("span_duration_seconds_count capture=span filename=noise", 3000.0),
        ("span_duration_seconds_count capture=span filename=secret", 30.0),
        ("events_total capture=filter", 30.0),
    ] {
        service.wait_for_metric(&format!("tripline_{selector}"), |it| it == count);
    }
    let emitted = service.metric("tripline_emitted_total capture=count");
    assert!((30.0..100.0).contains(&emitted), "{emitted}");
}

#[test]
fn a_traces_limit_spares_its_path() {
    let directory = TempDir::new().unwrap();
    let (open, place) = ("syscalls:sys_enter_openat", directory.path().display());
    let traced = |name: &str| {
        let options = format!("--rate-limit 20 -e {open} --path {place}/{name}");
        tripline(&format!("trace --format json {options} -- {}", noisy(&directory))).run().trace()
    };
    let rare = traced("secret");
    assert_eq!((rare.events(open).len(), rare.lost(open)), (10, 0));
    let common = traced("noise");
    assert!(common.lost(open) > 0 && common.events(open).len() as u64 + common.lost(open) == 1000);
}

#[test]
fn a_slow_span_outlasts_any_number_of_others_and_evictions_are_counted() {
    let mut target = Target::start("$W lseek --count 20000");
    let (pid, event) = (target.pid(), tripline_tests::lseek::EVENT);
    let service = Service::start(&format!(
        "[capture.leak]\npid = {pid}\nspan = '{event}(offset)..syscalls:sys_enter_ftruncate(length)'\n\
         [capture.calls]\npid = {pid}\nspan = ['syscalls:lseek', 'syscalls:wait4']"
    ));
    target.go();
    let metrics = service.metrics();
    let of = |selector: &str| sum(&metrics, &format!("tripline_{selector}"));
    assert_eq!(of("span_duration_seconds_count span=syscalls:lseek"), 20000.0);
    assert!(
        of("span_duration_seconds_sum span=syscalls:wait4")
            > of("span_duration_seconds_sum span=syscalls:lseek")
    );
    assert_eq!(of("spans_dropped_total capture=calls"), 0.0);
    let (open, evicted) =
        (of("spans_open capture=leak"), of("spans_dropped_total capture=leak cause=evicted"));
    assert!(open > 0.0 && evicted >= 3616.0 && open + evicted == 20000.0, "{open} and {evicted}");
}

#[test]
fn labels_that_are_cut_alike_stay_distinct() {
    let directory = TempDir::new().unwrap();
    let stem = format!("{}/{}", directory.path().display(), "n".repeat(70));
    let programs = ["a", "b"].map(|ending| format!("{stem}{ending}"));
    for program in &programs {
        Command::new("ln").arg("-s").arg(fixture("pairs")).arg(program).run().success();
    }
    let mut target =
        Target::start(&format!("{0} none; {1} none; {1} none", programs[0], programs[1]));
    let capture = |name: &str, event: &str| {
        format!("[capture.{name}]\npid = {}\nevent = '{event}'\nby = 'filename'\n", target.pid())
    };
    let config = capture("kernel", "sched:sched_process_exec")
        + &capture("call", "syscalls:sys_enter_execve");
    let mut service = Service::start(&config);
    target.go();
    service.wait_for_metric("tripline_events_total capture=call", |it| it == 3.0);
    let metrics = service.metrics();
    let series = |name: &str| {
        let lines = metrics
            .lines()
            .filter(|line| line.starts_with("tripline_events_total") && line.contains(name));
        Vec::from_iter(lines.filter_map(|line| Some(line.split_once("filename=")?.1)))
    };
    let (of_field, of_argument) = (series("\"kernel\""), series("\"call\""));
    assert!(of_field.len() == 2 && of_field == of_argument, "{metrics}");
}
