use tripline_tests::service::{Service, Target, get};
use tripline_tests::{Run, lseek, tripline};

use super::{lost, read_whole, seeks};

#[test]
fn a_limit_holds_across_cpus_and_counts_what_it_sheds() {
    let line = "--rate-limit 100 -- workload lseek --count 3000 --threads 2";
    let stream = tripline(&format!("trace --format json -e {} {line}", lseek::EVENT)).run().trace();
    let times =
        Vec::from_iter(stream.events(lseek::EVENT).iter().map(|it| it["ts"].as_u64().unwrap()));
    let allowed = 100 + (times[times.len() - 1] - times[0]) / 10_000_000 + 2;
    assert!((100..=allowed).contains(&(times.len() as u64)), "{} of {allowed}", times.len());
    assert_eq!(times.len() as u64 + lost(&stream, "rate_limit"), 6000);
}

#[test]
fn the_service_sheds_by_default_and_its_metrics_stay_true() {
    let mut target = Target::start("$W lseek --count 100000");
    let more = "by = 'fd'\nrecording = true\nmmap-pages = '8M'\nfail-on-loss = true";
    let mut service = Service::start(&(seeks("a", &target) + more));
    assert_eq!(get(&service.address, "/healthz").0, 200);
    target.go();
    assert_eq!(service.metric("tripline_events_total fd=1000"), 100_000.0);
    let shed = service.metric("tripline_lost_total cause=rate_limit");
    assert!(shed > 0.0);
    service.wait_for_metric("tripline_emitted_total", |emitted| emitted + shed == 100_000.0);
    service.wait_for_metric("tripline_gaps_total", |gaps| gaps > 0.0);
    assert_eq!(get(&service.address, "/healthz"), (503, "a: has lost events\n".into()));
    assert_eq!(lost(&read_whole(&service.stop().files(".tl")), "rate_limit"), shed as u64);
}

/// The filter rejects all but the last write of each burst, so the heat leaves no record.
#[test]
fn a_hot_watch_rests_for_longer_each_time() {
    let mut target = Target::start("$W lseek --count 1000 --write");
    let (pid, watch) = (target.pid(), lseek::WATCH);
    let mut service = Service::start(&format!(
        "[capture.a]\npid = {pid}\nevent = '{watch}'\nfilter = 'new == 0'\nrate-limit = 20\njson = true"
    ));
    target.go();
    service.process.wait_for_stderr("disarmed for 1s");
    service.wait_for_metric("tripline_gaps_total", |gaps| gaps > 0.0);
    let before = service.metric("tripline_hits_total");
    target.go();
    service.process.wait_for_stderr("disarmed for 2s");
    assert!(service.metric("tripline_hits_total") > before);

    let stream = read_whole(&service.stop().files(".jsonl"));
    let blind =
        Vec::from_iter(stream.gaps(watch).into_iter().filter(|it| it["cause"] == "disarmed"));
    assert!(blind.len() == 2 && blind.iter().all(|gap| gap["count"].is_null()), "{blind:?}");
    assert!(blind[0]["ts"].as_u64().unwrap() - blind[0]["from"].as_u64().unwrap() >= 1_000_000_000);
}
