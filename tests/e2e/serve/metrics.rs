use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use tripline_tests::service::{Service, Target, get, sum};
use tripline_tests::{Run, peer_path};

use super::{free_address, seeks};

/// The kernel cannot label by an array, so with this event and `by = 'args'` the agent counts all.
const WITH_ARRAY: &str = "{ event = 'raw_syscalls:sys_enter', filter = 'id == 9999' }";

#[test]
fn the_kernel_and_the_stream_agree() {
    let mut target = Target::start("$W lseek --count 500 --threads 3 --hop");
    let capture = |name: &str, more: &str| {
        let pid = target.pid();
        format!(
            "[capture.{name}]\npid = {pid}\nspan = 'syscalls:lseek'\nby = ['fd', 'ret', 'comm']\nhist = 'offset'\n{more}\n"
        )
    };
    let from_stream =
        capture("stream", &format!("event = {WITH_ARRAY}")).replace("by = [", "by = ['args', ");
    let config = capture("alone", "") + &capture("both", "json = true") + &from_stream;
    let mut service = Service::start(&config);
    assert!(service.process.stderr().contains("stream: running: 3 events; metrics in the agent"));
    target.go();
    service
        .wait_for_metric("tripline_span_duration_seconds_count capture=stream", |it| it >= 1500.0);
    let metrics = service.metrics();
    for name in ["alone", "both", "stream"] {
        let of = |selector: &str| {
            sum(&metrics, &format!("{selector} capture={name} fd=1002 comm=workload"))
        };
        assert_eq!(of("tripline_span_duration_seconds_count ret=-9"), 500.0, "{name}");
        assert_eq!(of("tripline_field_value_sum field=offset"), f64::from((0..500).sum::<u32>()));
        assert_eq!(
            [1, 256, 512].map(|le| of(&format!("tripline_field_value_bucket le={le}"))),
            [2.0, 257.0, 500.0]
        );
    }
    assert_eq!(sum(&metrics, "tripline_emitted_total capture=alone"), 0.0);

    let written = fs::read_to_string(&service.stop().files(".jsonl")[0]).unwrap();
    let written = tripline_tests::Stream::parse(&written);
    assert_eq!(written.counts("syscalls:sys_exit_lseek")["emitted"], written.of_type("span").len());
    let durations =
        Vec::from_iter(written.of_type("span").iter().map(|it| it["duration"].as_f64().unwrap()));
    let histogram =
        |part: &str| sum(&metrics, &format!("tripline_span_duration_seconds_{part} capture=both"));
    assert_eq!((histogram("sum") * 1e9).round(), durations.iter().sum::<f64>());
    for bound in (10..=36).map(|power| 2f64.powi(power)) {
        let below = durations.iter().filter(|&&it| it <= bound).count();
        assert_eq!(histogram(&format!("bucket le={}", bound / 1e9)), below as f64, "{bound}");
    }
}

#[test]
fn labels_are_capped_and_totals_stay_true() {
    let mut target = Target::start("$W lseek --count 100");
    let capped = "by = 'offset'\nmax-series = 10\n";
    let stream =
        seeks("stream", &target).replace("= {", "= [{").replace('}', &format!("}}, {WITH_ARRAY}]"));
    let stream = stream + &capped.replace("'offset'", "'offset, args'");
    let mut service = Service::start(&(seeks("kernel", &target) + capped + &stream));
    assert!(service.process.stderr().contains("metrics in the agent"));
    target.go();
    for name in ["kernel", "stream"] {
        service.wait_for_metric(&format!("tripline_events_total capture={name}"), |it| it == 100.0);
        assert_eq!(
            service.metric(&format!("tripline_events_total capture={name} overflow=true")),
            90.0
        );
    }
}

#[test]
fn spans_pair_by_key_and_by_depth() {
    let calls = tripline_tests::fixture("recursive");
    let mut target = Target::start(&format!("{}; $W lseek --count 9", calls.display()));
    let (pid, event) = (target.pid(), tripline_tests::lseek::EVENT);
    let service = Service::start(&format!(
        "[capture.calls]\npid = {pid}\nspan = 'uprobe:{}:descend/arg0=s32/'\nby = 'arg0'\n\
         [capture.keyed]\npid = {pid}\nspan = '{event}(fd,comm)..{event}(fd,comm)'\nby = 'offset'",
        calls.display()
    ));
    target.go();
    let spans = |part: &str| service.metric(&format!("tripline_span_duration_seconds_{part}"));
    let lengths = [0, 1, 2, 3].map(|depth| spans(&format!("sum capture=calls arg0={depth}")));
    assert!(lengths.is_sorted() && spans("count capture=calls") == 4.0, "{lengths:?}");
    assert_eq!(
        [0, 7].map(|offset| spans(&format!("count capture=keyed offset={offset}"))),
        [1.0; 2]
    );
    assert_eq!(spans("count capture=keyed"), 8.0);
}

#[test]
fn counters_add_up_across_children() {
    let mut target = Target::start("$W lseek --count 25 --write");
    let (pid, watch) = (target.pid(), tripline_tests::lseek::WATCH);
    let service =
        Service::start(&format!("[capture.a]\npid = {pid}\ncounter = ['{watch}', 'task-clock']"));
    for total in [25.0, 50.0] {
        target.go();
        assert_eq!(service.metric(&format!("tripline_perf_total event={watch}")), total);
    }
    assert!(service.metric("tripline_perf_total event=task-clock") > 0.0);
}

#[test]
fn idle_and_garbled_clients_do_not_shut_a_scraper_out() {
    let service = Service::start(&seeks("a", &Target::start("true")));
    let mut clients =
        Vec::from_iter((0..40).map(|_| TcpStream::connect(&service.address).unwrap()));
    let _ = clients[39].write_all(&[b'x'; 40_000]);
    assert_eq!(service.metric("tripline_build_info"), 1.0);
    assert_eq!(get(&service.address, "/other").0, 404);
}

#[test]
fn prometheus_on_host_answers_with_the_known_count() {
    let directory = tempfile::tempdir().unwrap();
    let hostile = directory.path().join("a\"} 1\n\\b");
    std::os::unix::fs::symlink(tripline_tests::workload_path(), &hostile).unwrap();
    let mut target = Target::start(&format!("'{}' lseek --count 1234", hostile.display()));
    let more = "by = ['comm', 'filename']\nhist = 'offset'\ncounter = 'cs'\njson = true\nrate-limit = 100\n";
    let exec = "}, 'sched:sched_process_exec']";
    let service =
        Service::start(&(seeks("a", &target).replace("= {", "= [{").replace('}', exec) + more));
    target.go();
    let path = |name| directory.path().join(name);
    fs::write(path("metrics"), service.metrics()).unwrap();
    let promtool = peer_path("promtool");
    Command::new("sh")
        .args(["-c", r#""$0" check metrics <"$1""#])
        .args([&promtool, &path("metrics")])
        .run()
        .success();
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/alerts.yml");
    Command::new(promtool).args(["check", "rules", rules]).run().success();

    let job = format!(
        "{{ job_name: tripline, static_configs: [{{ targets: ['{}'] }}] }}",
        service.address
    );
    fs::write(
        path("prometheus.yml"),
        format!("global: {{ scrape_interval: 200ms }}\nscrape_configs: [{job}]"),
    )
    .unwrap();
    let address = free_address();
    let mut prometheus = Command::new(peer_path("prometheus"))
        .args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ])
        .current_dir(&directory)
        .start();
    let query = |query: &str| {
        let answer =
            serde_json::from_str(&get(&address, &format!("/api/v1/query?query={query}")).1);
        answer.map(|it: serde_json::Value| it["data"]["result"][0].clone()).unwrap_or_default()
    };
    let most = "topk(1,tripline_events_total)";
    prometheus.wait_for("the count", |_| query(most)["value"][1] == "1234");
    assert_eq!(query(most)["metric"]["comm"], r#"a"} 1\n\\b"#);
    let executed = query("tripline_events_total%7Bfilename!=%22%22%7D");
    assert!(executed["metric"]["filename"].as_str().unwrap().ends_with(r#"/a"} 1\n\\b"#));
}
