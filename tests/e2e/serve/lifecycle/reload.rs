//! Reloads that change a capture.

use std::process::Command;

use tripline_tests::service::{Service, Target, get};
use tripline_tests::{Run, fixture, lseek, tripline_path};

use super::{read_whole, seeks};

#[test]
fn a_changed_capture_marks_what_it_missed_and_repeats_nothing() {
    let mut target = Target::start("$W lseek --count 100000000 --rate 2000");
    let config = |series| seeks("a", &target) + &format!("json = true\nmax-series = {series}");
    let configs = [config(10), config(11), config(12)];
    let mut service = Service::start(&configs[0]);
    target.0.send_line();
    for config in &configs {
        service.reload(config);
        service.wait_for_metric("tripline_emitted_total", |it| it > 0.0);
    }
    let stream = read_whole(&service.stop().files(".jsonl"));
    let (events, gaps) = (stream.events(lseek::EVENT), stream.gaps(lseek::EVENT));
    assert_eq!(Vec::from_iter(gaps.iter().map(|it| &it["cause"])), ["disarmed"; 2]);
    let offsets = stream.integers(lseek::EVENT, "offset");
    assert!(offsets[0] == 0 && offsets.is_sorted_by(|one, next| one < next));
    for at in (1..offsets.len()).filter(|&at| offsets[at] != offsets[at - 1] + 1) {
        let (before, after) = (events[at - 1]["ts"].as_u64(), events[at]["ts"].as_u64());
        let is_here =
            |it: &&serde_json::Value| it["from"].as_u64() <= after && before <= it["ts"].as_u64();
        assert!(gaps.iter().any(is_here), "nothing marks the loss before {}", offsets[at]);
    }
}

#[test]
fn a_change_that_cannot_be_armed_is_refused_and_totals_survive() {
    let mut target = Target::start("$W lseek --count 300");
    let good = seeks("a", &target) + "json = true\nrate-limit = 1\n";
    let mut service = Service::start(&good);
    target.go();
    service.reload(&good.replace("fd >=", "fdd >="));
    assert!(service.process.stderr().contains("not reloading a, which goes on as it was: "));
    assert_eq!(service.metric("tripline_config_last_reload_successful"), 0.0);
    target.go();
    assert_eq!(service.count("tripline_events_total"), 600);

    let lost = service.count("tripline_lost_total");
    service.reload(&(good + "max-series = 5"));
    assert_eq!(service.metric("tripline_config_last_reload_successful"), 1.0);
    service.reload(&seeks("b", &target));
    assert!(lost > 0 && service.stop().log.contains(&format!("stopped: {lost} lost")));
}

#[test]
fn a_change_gets_the_watch_slots_of_the_old_capture_or_gives_them_back_on_host() {
    let target = Command::new(fixture("watched")).arg("threads").start().ready();
    let config = |slots: u64| {
        let watches = Vec::from_iter((1..=slots).map(|it| format!("mem:{:#x}/8:w", it << 12)));
        format!("[capture.a]\npid = {}\nevent = {watches:?}\n", target.pid())
    };
    let mut service = Service::start(&config(3));
    for (slots, is_accepted) in [(4, 1.0), (17, 0.0)] {
        service.reload(&config(slots));
        assert_eq!(service.metric("tripline_config_last_reload_successful"), is_accepted);
        assert_eq!(service.metrics().matches("\ntripline_hits_total{").count(), 4);
        assert_eq!(get(&service.address, "/healthz").1, "a: running\n");
    }
}

/// In a PID namespace of its own, where the next id can be chosen.
#[test]
fn the_next_owner_of_an_id_is_never_traced_on_host() {
    let script = r#"
        said() { until grep -q "$1" log; do sleep 0.05; done; }
        configure() { printf "metrics.listen = 0\n[capture.a]\npid = $1\nevent = '$E'\n$2" >a.toml; }
        sleep 600 & first=$!
        configure $first
        : >log
        "$0" serve --config a.toml 2>>log & service=$!
        said ready:
        kill $first; wait $first; said 'a: ended'
        sleep 1.1
        until [ "$next" = $first ]; do
            echo $((first - 1)) >/proc/sys/kernel/ns_last_pid
            sleep 600 & next=$!
        done
        "$0" serve --check --config a.toml 2>>log
        for change in '' 'max-series = 5'; do
            configure $first "$change"
            cat log >&2; : >log
            kill -HUP $service; said reloaded:
        done
        cat log >&2"#;
    let directory = tempfile::tempdir().unwrap();
    let said = Command::new("unshare")
        .args(["--pid", "--kill-child", "--mount-proc", "sh", "-c", script])
        .arg(tripline_path())
        .env("E", lseek::EVENT)
        .current_dir(&directory)
        .run()
        .says("started after the file named it")
        .stderr;
    assert_eq!(said.matches("reloaded: 0 of 1 captures running").count(), 2, "{said}");
    assert_eq!(said.matches("a: running").count(), 1, "{said}");
}
