//! However a trace ends, it is whole, and nothing stays attached.

use std::fs::{self, File};
use std::io::{Read, pipe};
use std::path::Path;
use std::process::Command;

use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Signal, Stream, tripline, tripline_path, wait_until, workload};

const ENDLESS: &str = "workload lseek --count 100000000000";

#[test]
fn three_events_and_an_immediate_exit_are_all_there() {
    for _ in 0..3 {
        let command = format!("trace --format json -e {EVENT} -- workload lseek --count 3");
        assert_eq!(tripline(&command).run().trace().integers(EVENT, "offset"), [0, 1, 2]);
    }
}

#[test]
fn three_events_and_a_signal_are_all_there() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut target = workload("lseek --count 3 --wait --linger").start().ready();
        let command = format!("trace --format json -e {EVENT} -p {}", target.pid());
        let agent = tripline(&command).start().armed();
        target.send_line();
        target.wait_for_stderr("workload: done");
        agent.signal(signal);
        assert_eq!(agent.finish().trace().integers(EVENT, "offset"), [0, 1, 2]);
    }
}

#[test]
fn a_trace_under_nohup_outlives_a_hangup() {
    let mut target = workload("lseek --count 3 --rate 20 --wait").start().ready();
    let script =
        format!("trap '' HUP; exec \"$0\" trace --format json -e {EVENT} -p {}", target.pid());
    let agent = Command::new("sh").args(["-c", &script]).arg(tripline_path()).start().armed();
    agent.signal(Signal::HUP);
    target.send_line();
    assert_eq!(agent.finish().trace().integers(EVENT, "offset"), [0, 1, 2]);
}

#[test]
fn an_interrupt_ends_a_flood_and_its_command() {
    let mut agent =
        tripline(&format!("trace --format json -m 64K -e {EVENT} -- {ENDLESS}")).start();
    agent.wait_for_stdout(r#""offset":"#);
    Stream::checked(&agent.interrupt().exits_with(128 + 2).stdout);
}

#[test]
fn the_status_is_the_commands_own() {
    let status = |command| tripline(&format!("trace -e {EVENT} {command}")).run().status.code();
    let commands =
        ["-- sh -c 'exit 7'", "-- sh -c 'kill -9 $$'", "-d 50ms -- sleep 600", "-- /missing"];
    assert_eq!(commands.map(status), [7, 128 + 9, 128 + 15, 127].map(Some));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (mut reader, writer) = pipe().unwrap();
    let agent = tripline(&format!("trace -e {EVENT} -- {ENDLESS}")).start_into(writer);
    reader.read_exact(&mut [0; 1000]).unwrap();
    drop(reader);
    assert_eq!(agent.finish().success().stderr, "");
}

#[test]
fn a_full_disk_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let mut agent = tripline(&format!("trace -e {EVENT} -- workload lseek"));
    agent.start_into(full).finish().exits_with(125).says("No space left on device");
}

#[test]
fn a_mistake_is_named_and_the_command_never_runs() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("ran");
    for (options, cause) in [
        ("-e sched:sched_swich", "did you mean sched:sched_switch?"),
        ("-e sched:sched_switch --filter 'nxt == 1'", "it has prev_comm, prev_pid"),
        ("-e sched:sched_switch --filter 'prev_pid == bash'", "is a number"),
        ("-e sched:sched_switch -e sched:sched_switch --filter 'cpu == 0'", "/name=other/"),
        ("-e sched:sched_switch -C 9999", "there is no CPU 9999"),
        ("-e sched:sched_switch -p 4194305", "there is no process 4194305"),
    ] {
        let command = format!("trace {options} -- touch {}", file.display());
        tripline(&command).run().exits_with(125).says(cause);
        assert!(!file.exists());
    }
}

/// The ids of the programs that a process holds or has attached as raw tracepoints.
fn programs_of(pid: u32) -> Vec<u32> {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    let text: String = infos.flat_map(|entry| fs::read_to_string(entry.path())).collect();
    text.lines().filter_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok()).collect()
}

#[allow(unsafe_code)]
fn is_loaded(id: u32) -> bool {
    const GET_NEXT_PROGRAM_ID: u32 = 11;
    let mut attribute = [id - 1, 0, 0];
    // SAFETY: the kernel writes only the second word.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, GET_NEXT_PROGRAM_ID, &raw mut attribute, 12) };
    result == 0 && attribute[1] == id
}

#[test]
fn nothing_stays_attached_after_any_exit() {
    let target = workload("lseek --wait").start().ready();
    for signal in [Signal::INT, Signal::KILL] {
        let events = format!("{EVENT},sched:sched_switch,sched:sched_waking");
        let agent = tripline(&format!("trace --format json -e {events} -p {}", target.pid()))
            .start()
            .armed();
        let (pid, programs) = (agent.pid(), programs_of(agent.pid()));
        assert!(programs.len() >= 5 && programs.iter().all(|&id| is_loaded(id)));
        agent.signal(signal);
        agent.finish();
        assert!(!Path::new(&format!("/proc/{pid}")).exists());
        wait_until("the programs are gone", || !programs.iter().any(|&id| is_loaded(id)));
    }
}
