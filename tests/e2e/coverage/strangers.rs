//! Loss outside the scope is not charged to it, and loss inside is not hidden.

use std::fs;

use tripline_tests::guest::{self, Kernel};
use tripline_tests::workload_path;

use super::cgroups::Cgroup;
use super::*;

/// Two tasks on one CPU preempt each other inside map calls, where the kernel runs no program for
/// the switch. They also keep a sampled clock over its limit.
#[test]
fn guest_skipped_withheld_and_throttled_hits_are_charged_only_to_their_own_scope() {
    guest::on(&[Kernel::V7_3], || {
        let (busy, idle) = (Cgroup::new("busy"), Cgroup::new("idle"));
        fs::write("/proc/sys/kernel/perf_event_max_sample_rate", "250").unwrap();
        let events = "-e sched:sched_switch/name=skipped/ -e cs/period=1,name=withheld/ \
                      -e cpu-clock/period=500000,name=throttled/";
        let start = |cgroup: &Cgroup| {
            trace(&format!("--cgroup {} -C 1 {events} --fail-on-loss", cgroup.path)).start().armed()
        };
        let (outside, mut inside) = (start(&idle), start(&busy));
        let line = format!("taskset 2 {:?} map-calls", workload_path());
        let strangers = [(); 2].map(|()| busy.command("app", &line).start().ready());
        for cause in ["skipped", "withheld", "throttled"] {
            inside.wait_for_stdout(&format!(r#""cause":"{cause}""#));
        }
        drop(strangers);
        inside.interrupt().exits_with(1);
        let stream = outside.interrupt().trace();
        assert!(stream.of_type("lost").is_empty() && stream.counts("withheld")["hits"] == 0);
        assert_eq!(stream.counts("skipped")["skipped"], 0);
    });
}
