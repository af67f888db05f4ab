//! Whatever goes missing is counted, and nobody else misses anything.

use std::fs;
use std::io::{Read, pipe};

use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Running, Signal, Stream, perf, tripline, wait_until, workload};

const CALLS: u64 = 100_000;

fn waiting_flood(calls: u64) -> Running {
    workload(&format!("lseek --count {calls} --wait --linger")).start().ready()
}

fn flood(target: &mut Running) {
    target.send_line();
    target.wait_for_stderr("workload: done");
}

/// Asserts that each run of missing offsets is marked where it is, with its exact length.
fn assert_gaps_fit(trace: &Stream, calls: u64) {
    let (mut next, mut marked) = (0, 0);
    for line in trace.lines.iter().filter(|line| line["event"] == EVENT) {
        if line["type"] == "lost" {
            assert_eq!(line["cause"], "ring_full");
            assert!(line["from"].as_u64() <= line["ts"].as_u64());
            marked += line["count"].as_u64().unwrap();
        } else {
            let offset = line["fields"]["offset"].as_u64().unwrap();
            assert!(offset >= next + marked, "{line} follows a gap that is too long");
            next += 1;
        }
    }
    assert_eq!((next + marked, marked), (calls, trace.lost(EVENT)));
    assert!(marked > 0, "nothing was lost");
}

#[test]
fn a_stopped_agent_with_a_tiny_ring_accounts_for_every_hit() {
    let mut target = waiting_flood(CALLS);
    let command = format!("trace --format json --fail-on-loss -m 1 -e {EVENT} -p {}", target.pid());
    let agent = tripline(&command).start().armed();
    agent.signal(Signal::STOP);
    let tasks = format!("/proc/{}/task", agent.pid());
    wait_until("the agent has stopped", || {
        let state = |task: fs::DirEntry| fs::read_to_string(task.path().join("stat")).unwrap();
        fs::read_dir(&tasks).unwrap().flatten().map(state).all(|stat| stat.contains(") T "))
    });
    flood(&mut target);
    agent.signal(Signal::CONT);
    let trace = Stream::checked(&agent.interrupt().exits_with(1).says("gaps").stdout);
    assert_gaps_fit(&trace, CALLS);
    assert_eq!(trace.counts(EVENT)["hits"], CALLS);
}

#[test]
fn a_blocked_reader_costs_bounded_memory_and_counted_loss() {
    let calls = 3 * CALLS;
    let mut target = waiting_flood(calls);
    let (mut reader, writer) = pipe().unwrap();
    let command = format!("trace --format json -m 256K -e {EVENT} -p {}", target.pid());
    let agent = tripline(&command).start_into(writer);
    let mut text = vec![0];
    reader.read_exact(&mut text).unwrap();
    let anonymous_kib = || -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", agent.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    let before = anonymous_kib();
    flood(&mut target);
    assert!(anonymous_kib() < before + 8192, "it grew towards the flood's 21 MB");
    target.finish().success();
    reader.read_to_end(&mut text).unwrap();
    agent.finish().success().says("lost");
    assert_gaps_fit(&Stream::checked(&String::from_utf8(text).unwrap()), calls);
}

#[test]
fn perf_and_a_second_agent_still_count_every_hit_on_host() {
    let events = format!("{EVENT},sched:sched_process_exit,raw_syscalls:sys_exit");
    let mut target = waiting_flood(1000);
    // These two have a scope that the other's calls are outside of.
    let command = format!("trace --format json -e {events} -p {}", target.pid());
    let agents = [(); 2].map(|()| tripline(&command).start().armed());
    let counted =
        perf(&format!("stat -x, -e {events} -- workload lseek --count 777")).run().success();
    assert!(counted.stderr.contains(&format!("\n777,,{EVENT}")), "{}", counted.stderr);
    assert!(counted.stderr.contains("\n1,,sched:sched_process_exit"), "{}", counted.stderr);
    flood(&mut target);
    for agent in agents {
        assert_eq!(agent.interrupt().trace().events(EVENT).len(), 1000);
    }
}
