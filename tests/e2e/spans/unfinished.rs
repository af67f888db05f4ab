//! What is still open at the end, and what was open before the start.

use std::fs;
use std::process::Command;
use std::time::Instant;

use tripline_tests::{Run, Running, tripline, wait_until};

use super::{MILLISECOND, number, parse, program, waits};

pub fn wait_until_blocked(pid: u32) {
    let state = || fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    wait_until("it blocks", || state().contains(") S "));
}

/// A process that is blocked in opening the FIFO at the returned path.
fn blocked(directory: &tempfile::TempDir) -> (Running, String) {
    let fifo = directory.path().join("fifo").display().to_string();
    Command::new("mkfifo").arg(&fifo).run().success();
    let target = waits(&["open", &fifo]);
    wait_until_blocked(target.pid());
    (target, fifo)
}

#[test]
fn a_blocked_process_shows_the_call_that_it_is_in() {
    let directory = tempfile::tempdir().unwrap();
    let (target, fifo) = blocked(&directory);
    let (pid, began) = (target.pid(), Instant::now());
    let options = format!("--span 'syscalls:*' --span sched:offcpu -p {pid} -d 200ms");
    let file = directory.path().join("a.tl").display().to_string();
    let live = tripline(&format!("trace --format json {options}")).run().success();
    tripline(&format!("record -o {file} {options}")).run().success();
    let line = format!("report {file} --span 'syscalls:*' --span sched:offcpu");
    let replayed = tripline(&format!("{line} --format json")).run().success();
    for stream in [parse(&live), parse(&replayed)] {
        let [call, wait] = stream.of_type("unfinished")[..] else { panic!("{:?}", stream.lines) };
        assert_eq!([&call["span"], &call["start"]["filename"]], ["syscalls:openat", &fifo]);
        assert_eq!([&wait["span"], &wait["start_names"]["state"]], ["sched:offcpu", "S"]);
        assert!(call["tid"] == pid && call["began_earlier"] == true && call["end"].is_null());
        let bounds = 200 * MILLISECOND..began.elapsed().as_nanos() as u64;
        assert!(bounds.contains(&number(&call["duration"])), "{call}");
    }
    let text = tripline(&line).run().success().stdout;
    assert!(text.contains(") <unfinished> [began before the trace]"), "{text}");
    let text = tripline(&format!("{line} --by comm")).run().success().stdout;
    let table = text.split("unfinished, time so far:\n").nth(1).expect("there is a table");
    let row = Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace());
    assert_eq!([row[0], row[9]], ["2", "open"], "{text}");
    assert!(!tripline(&format!("{line} --min 1h")).run().success().stdout.contains("<unfinished>"));
}

#[test]
fn a_call_that_began_earlier_ends_even_if_its_end_is_filtered() {
    for (filter, spans) in [("ret >= 0", 1), ("ret < 0", 0)] {
        let directory = tempfile::tempdir().unwrap();
        let (target, fifo) = blocked(&directory);
        let line = format!(
            "trace --format json --span syscalls:openat --filter '{filter}' -p {}",
            target.pid()
        );
        let agent = tripline(&line).start().armed();
        fs::write(&fifo, "").unwrap();
        target.finish().success();
        let stream = parse(&agent.finish().success());
        assert_eq!([stream.of_type("span").len(), stream.of_type("unfinished").len()], [spans, 0]);
        assert!(stream.of_type("span").iter().all(|span| span["began_earlier"] == true));
    }
}

#[test]
fn a_process_that_has_exited_does_not_seem_to_hang() {
    let program = program("pairs");
    let spans = format!(
        "--span uprobe:{program}:echo --span syscalls:exit_group --span syscalls:clock_nanosleep"
    );
    let stream = parse(
        &tripline(&format!("trace --format json {spans} -- {program} leave")).run().success(),
    );
    let [call] = stream.of_type("unfinished")[..] else { panic!("{:?}", stream.lines) };
    assert!(call["start"]["arg0"] == -2 && call["exited"] == true, "{call}");
    // Its parent's sleep lies between its exit and the end of the trace.
    assert!(stream.of_type("span").len() == 1);
    let began = |line: &serde_json::Value| number(&line["ts"]) - number(&line["duration"]);
    assert!(began(call) > began(stream.of_type("span")[0]), "{call}");
}

#[test]
fn what_a_leak_holds_adds_up() {
    let span = "syscalls:sys_enter_lseek(offset)..syscalls:sys_enter_ftruncate(length)";
    let line = format!("trace --span '{span}' --hist offset -- {} seek", program("pairs"));
    let text = tripline(&line).run().success().stdout;
    let table = text.split("unfinished, offset:\n").nth(1).expect("there is a table");
    assert_eq!(Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace())[..2], ["10", "45"]);
}
