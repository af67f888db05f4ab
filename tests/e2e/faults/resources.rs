use std::fs::{self, File};
use std::io::read_to_string;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Stream, tripline, tripline_path, workload};

use super::{assert_accounted, shell, tracing, wait_until_nothing_is_loaded};

#[test]
fn a_trace_outlives_its_output_directory() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.json");
    let output = format!("--format json -o {}", path.display());
    let line = format!("trace {output} -e {EVENT} -- workload lseek --wait --count 500");
    let agent = tripline(&line).start().ready();
    let file = File::open(&path).unwrap();
    directory.close().unwrap();
    agent.finish().success();
    assert_accounted(&Stream::checked(&read_to_string(file).unwrap()), 1, 500);
}

#[test]
fn a_disk_that_fills_mid_trace_and_a_memory_limit_in_a_guest() {
    guest::on(&[Kernel::V6_1], || {
        a_full_disk_is_an_error();
        a_memory_limit_leaves_the_trace_exact_or_ends_the_agent_alone();
    });
}

fn a_full_disk_is_an_error() {
    shell("mkdir /small; mount -t tmpfs -o size=64k tmpfs /small");
    let target = workload("lseek --count 1000000000 --rate 2000").start();
    tracing(&target, "-o /small/trace.json").run().exits_with(1).says("No space left on device");
    wait_until_nothing_is_loaded();
}

fn a_memory_limit_leaves_the_trace_exact_or_ends_the_agent_alone() {
    shell("cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir limited");
    for (limit, enough) in [("128M", true), ("2M", false)] {
        fs::write("/sys/fs/cgroup/limited/memory.max", limit).unwrap();
        let mut target = workload("lseek --wait --count 5000").start().ready();
        let line = format!(
            "echo $$ >/sys/fs/cgroup/limited/cgroup.procs; exec {} trace --format json -e {EVENT} -p {}",
            tripline_path().display(),
            target.pid()
        );
        let mut agent = Command::new("sh").args(["-ec", &line]).start();
        if enough {
            agent = agent.armed();
            target.send_line();
            target.finish().success();
            assert_accounted(&agent.finish().trace(), 1, 5000);
        } else {
            let ended = agent.finish();
            let refused = ended.status.code() == Some(1) && ended.stderr.contains("memory");
            assert!(refused || ended.status.signal() == Some(libc::SIGKILL), "{}", ended.stderr);
            target.finish().success();
        }
        wait_until_nothing_is_loaded();
    }
}
