//! Block requests against the device's own `stat`, beside a stranger on the same disk.

use std::fs;
use std::process::Command;

use tripline_tests::guest::{Guest, Kernel};
use tripline_tests::{Run, Stream, fixture, tripline, wait_until};

use super::{parse, program};

const DEVICE: &str = "/dev/nvme0n1";
const ROUNDS: u64 = 40;

/// The reads and the flushes that the device has completed.
fn completed() -> [u64; 2] {
    let stat = fs::read_to_string("/sys/block/nvme0n1/stat").unwrap();
    let columns = Vec::from_iter(stat.split_whitespace().flat_map(str::parse::<u64>));
    [columns[0], columns[15]]
}

fn traced(options: &str) -> Stream {
    let line =
        format!("trace --format json {options} -- {} disk {DEVICE} {ROUNDS}", program("waits"));
    parse(&tripline(&line).run().success())
}

fn count(stream: &Stream, operation: &str) -> u64 {
    stream.of_type("span").iter().filter(|it| it["start_names"]["op"] == operation).count() as u64
}

fn requests_belong_to_their_task(schedulers: &[&str]) {
    wait_until("the disk is there", || fs::metadata(DEVICE).is_ok());
    for scheduler in schedulers {
        fs::write("/sys/block/nvme0n1/queue/scheduler", scheduler).unwrap();
        let before = completed();
        let stream = traced("--span block:request");
        let [reads, flushes] = [0, 1].map(|column| completed()[column] - before[column]);
        let counts = ["read", "write", "flush"].map(|operation| count(&stream, operation));
        assert_eq!(counts, [reads, ROUNDS, flushes], "{scheduler}: {}", stream.summary());
        assert!(reads >= ROUNDS && flushes >= ROUNDS && stream.of_type("unfinished").is_empty());
        for span in stream.of_type("span") {
            assert_eq!([&span["comm"], &span["start"]["disk"]], ["disk", "nvme0n1"], "{span}");
            assert_eq!(span["end"]["failed"], false);
        }
    }

    let _stranger = Command::new(fixture("waits")).args(["disk", DEVICE, "200000"]).start();
    let stream = traced("--span block:request --filter 'op != flush'");
    assert_eq!(["read", "write"].map(|operation| count(&stream, operation)), [ROUNDS; 2]);
    assert_eq!(stream.of_type("span").len() as u64, 2 * ROUNDS);
}

#[test]
fn guest_requests_belong_to_their_task_on_the_oldest_kernel() {
    Guest::new(Kernel::V5_10)
        .with_disk()
        .test(|| requests_belong_to_their_task(&["none", "mq-deadline"]));
}

#[test]
fn guest_requests_belong_to_their_task_on_a_later_kernel() {
    Guest::new(Kernel::V6_12).with_disk().test(|| {
        // Its other schedulers are modules.
        requests_belong_to_their_task(&["none"]);
        let span = "block:block_rq_issue(dev,sector)..block:block_rq_complete(dev,sector)";
        let stream = traced(&format!("--span '{span}' --filter 'rwbs ~ R*'"));
        assert_eq!(stream.of_type("span").len() as u64, ROUNDS, "{}", stream.summary());
    });
}

#[test]
fn the_request_programs_load() {
    let stream =
        parse(&tripline("trace --format json --span block:request -- true").run().success());
    assert!(stream.summary()["spans"]["block:request"].is_object());
}
