use std::fs;
use std::process::Command;

use tripline_tests::guest::{self, Kernel};
use tripline_tests::service::Service;
use tripline_tests::{Run, Running, fixture, lseek, workload_path};

use super::read_whole;

/// Starts a program as systemd does: in a cgroup that is new each time.
fn start_in(cgroup: &str, line: &str) -> Running {
    let cgroup = format!("/sys/fs/cgroup/{cgroup}");
    let _ = fs::remove_dir(&cgroup);
    fs::create_dir_all(&cgroup).unwrap();
    Command::new("sh")
        .args(["-c", &format!("echo 0 >{cgroup}/cgroup.procs && exec {line}")])
        .start()
}

#[test]
fn a_unit_in_a_guest_is_awaited_and_followed_across_restarts() {
    guest::on(&[Kernel::V5_10], || {
        // As under systemd. Until some controller is enabled, Linux 5.10 hands none down.
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+pids").unwrap();
        let (event, watch) = (lseek::EVENT, "mem:counter:w");
        let mut service = Service::start(&format!(
            "[capture.seeks]\nunit = 'app'\nevent = '{event}'\nfilter = 'fd == 1000'\n\
             [capture.time]\nunit = 'app'\ncounter = 'cpu-clock'\n\
             [capture.watch]\nunit = 'app.service'\nevent = '{watch}'\njson = true\n"
        ));
        assert_eq!(service.metric("tripline_capture_state capture=watch state=waiting"), 1.0);

        let seek = format!("{} lseek --count 5", workload_path().display());
        let (unit, below) = ("system.slice/app.service", "other.slice/app.service/worker");
        for cgroup in [unit, unit, below, "container/app.service", "system.slice/app.services"] {
            start_in(cgroup, &seek).finish().success();
        }
        assert_eq!(service.metric("tripline_events_total capture=seeks"), 15.0);
        for cgroup in [below, "other.slice/app.service"] {
            fs::remove_dir(format!("/sys/fs/cgroup/{cgroup}")).unwrap();
        }

        for _ in 0..2 {
            let time = service.metric("tripline_perf_total");
            let app = start_in(unit, &format!("{} threads", fixture("watched").display())).ready();
            service.wait_for_metric("tripline_capture_state capture=watch state=running", |it| {
                it == 1.0
            });
            // Long enough for the counter to have found the new cgroup.
            std::thread::sleep(std::time::Duration::from_secs(2));
            app.finish().exits_with(7);
            service.wait_for_metric("tripline_capture_state capture=watch state=waiting", |it| {
                it == 1.0
            });
            assert!(service.metric("tripline_perf_total") > time);
        }
        let stream = read_whole(&service.stop().files(".jsonl"));
        assert_eq!(stream.integers(watch, "new"), Vec::from_iter((1..=300).chain(1..=300)));
        assert_eq!(Vec::from_iter(stream.gaps(watch).iter().map(|it| &it["cause"])), ["disarmed"]);
    });
}
