//! Captures that could go blind, stall, or be charged a stranger's loss.

mod cgroups;
mod hot;
mod hung_on_host;
mod names;
mod setuid;
mod strangers;

use std::process::Command;

use serde_json::Value;
use tripline_tests::lseek::EVENT;
use tripline_tests::{Finished, Run, Running, Stream, fixture, tripline};

use crate::stacks::symbols;

/// What `toil` does for each `work` and `child`.
const PAGES: usize = 500;
const SEEKS: usize = 20;
const WORKER: &str = "touch_pages";
const FAULTS: &str = "-e page-faults/period=1,name=faults/";
/// Counts the seeks, and then the page faults.
const COUNTERS: &str = "-e syscalls:sys_enter_lseek --filter 'fd == 1000' -e page-faults";

fn trace(arguments: &str) -> Command {
    tripline(&format!("trace --format json {arguments}"))
}

fn counting(arguments: &str) -> Running {
    let mut running = tripline(&format!("stat -v --format json {arguments}")).start();
    running.wait_for_stderr("counting\n");
    running
}

fn counts(finished: Finished) -> Vec<Value> {
    Stream::parse(&finished.success().stdout).lines
}

/// How many of an event's hits have `toil`'s worker among their frames.
fn by_worker(stream: &Stream, event: &str) -> usize {
    let events = stream.events(event).into_iter().filter(|it| it["stack"].is_array());
    events.filter(|it| symbols(it).contains(&WORKER)).count()
}

fn seeks(stream: &Stream) -> usize {
    stream.integers(EVENT, "fd").iter().filter(|&&fd| fd == 1000).count()
}

/// Waits until `stat -v` has opened its counters again.
fn wait_for_reopening(agent: &mut Running, times: usize) {
    agent.wait_for("counters are open again", |it| {
        it.stderr().matches("counting again").count() >= times
    });
}

#[test]
fn a_watch_on_shared_memory_says_what_it_cannot_see() {
    let target = Command::new(fixture("toil")).args(["share", "wait"]).start().ready();
    for (variable, is_shared) in [("shared[0]", true), ("counter", false)] {
        let agent = trace(&format!("-e mem:{variable}:w -p {}", target.pid())).start().armed();
        assert_eq!(agent.interrupt().success().stderr.contains("shared memory"), is_shared);
    }
}

/// The emulated PMU has 7 counters.
#[test]
#[cfg(target_arch = "aarch64")]
fn samples_that_take_turns_on_the_counters_say_so() {
    let run = |events: usize| {
        let events = (0..events).map(|it| format!("-e cycles/name=c{it},period=100000000/ "));
        trace(&format!("{} -- workload lseek --count 200000", String::from_iter(events))).run()
    };
    run(14).success().says("% of the time");
    assert!(!run(1).success().stderr.contains("% of the time"));
}
