//! However a trace ends, it is whole, and nothing stays attached.

use std::fs::{self, File};
use std::io::{Read, Write, pipe};
use std::path::Path;
use std::process::Command;

use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use tripline_tests::lseek::EVENT;
use tripline_tests::{
    Run, Signal, Stream, tripline, tripline_path, wait_until, workload, workload_path,
};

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

/// Each command that observes, writing to standard output for as long as there are seeks.
fn observers() -> [String; 3] {
    ["trace --format json", "record -q -o -", "stat -x, -I 10ms"]
        .map(|it| format!("{it} -e {EVENT}"))
}

/// It seeks until its input ends, then says "finished" and exits with 3.
fn job() -> String {
    let seeks = format!("{} lseek --count 1000000000 --rate 1000", workload_path().display());
    let end = "read x; kill $!; wait 2>&-; echo finished >&2; exit 3";
    format!("sh -c '{seeks} & echo workload: ready >&2; {end}'")
}

fn holds_events(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let mut links = descriptors.flat_map(|it| fs::read_link(it.path()));
    links
        .any(|it| ["anon_inode:[perf_event]", "anon_inode:bpf_link"].map(Path::new).contains(&&*it))
}

#[test]
fn a_closed_pipe_detaches_quietly_and_the_command_runs_to_its_end() {
    for observer in observers() {
        let (reader, writer) = pipe().unwrap();
        let mut agent = tripline(&format!("{observer} -- {}", job())).start_into(writer).ready();
        assert!(holds_events(agent.pid()));
        drop(reader);
        agent.wait_for("everything to detach", |agent| !holds_events(agent.pid()));
        assert_eq!(agent.finish().exits_with(3).stderr, "workload: ready\nfinished\n");
    }
}

#[test]
fn a_closed_pipe_leaves_the_time_limit_in_force_on_host() {
    let (mut reader, writer) = pipe().unwrap();
    let agent = tripline(&format!("trace -d 1s -m 64K -e {EVENT} -- {ENDLESS}")).start_into(writer);
    reader.read_exact(&mut [0]).unwrap();
    drop(reader);
    assert_eq!(agent.finish().exits_with(128 + 15).stderr, "");
}

#[test]
fn a_full_disk_is_an_error_at_once_and_the_command_runs_to_its_end() {
    for observer in observers() {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let mut agent = tripline(&format!("{observer} -- {}", job())).start_into(full).ready();
        agent.wait_for_stderr("No space left on device");
        let stderr = agent.finish().exits_with(125).says("finished").stderr;
        assert_eq!(stderr.matches("error: ").count(), 1, "{stderr}");
    }
}

#[test]
fn a_limit_on_file_size_is_an_error_and_the_command_runs_to_its_end() {
    let script = format!("ulimit -f 16; exec \"$0\" trace --format json -e {EVENT} -- {}", job());
    let mut agent = Command::new("sh").args(["-c", &script]).arg(tripline_path()).start().ready();
    agent.wait_for_stderr("File too large");
    agent.finish().exits_with(125).says("finished");
}

#[test]
fn one_ctrl_c_at_a_terminal_reaches_the_command_once_on_host() {
    let command =
        r#"trap "echo interrupted >&2" INT; echo started >&2; until read x; do :; done; exit 3"#;
    // The second command leaves the terminal's foreground group, so only Tripline can tell it.
    for (observer, wrapper) in observers().iter().zip(["", "setsid", ""]) {
        let master =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&master).unwrap();
        let terminal = ptsname(&master, []).unwrap().into_string().unwrap();
        let observer = observer.replace(" -q", "");
        let script = format!(
            "exec setsid -wc \"$0\" {observer} -- {wrapper} sh -c '{command}' < {terminal}"
        );
        let mut agent = Command::new("sh").args(["-c", &script]).arg(tripline_path()).start();
        let mut keyboard = File::from(master);
        agent.wait_for_stderr("started");
        keyboard.write_all(b"\x03").unwrap();
        agent.wait_for_stderr("waiting for the command");
        keyboard.write_all(b"\n").unwrap();
        assert_eq!(agent.finish().exits_with(3).stderr.matches("interrupted").count(), 1);
    }
}

#[test]
#[allow(unsafe_code, reason = "real-time signals have no names")]
fn a_stray_signal_changes_nothing() {
    let line = format!("trace --format json -e {EVENT} -- workload lseek --count 3 --wait");
    let mut agent = tripline(&line).start().ready();
    let named = [libc::SIGXFSZ, libc::SIGUSR1, libc::SIGUSR2, libc::SIGPROF, libc::SIGIO];
    for number in named.into_iter().chain([libc::SIGRTMIN() + 1, libc::SIGRTMAX()]) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::kill(agent.pid() as i32, number) };
    }
    agent.wait_for("each to be ignored", |agent| agent.stderr().matches("ignoring").count() == 6);
    assert_eq!(agent.finish().trace().integers(EVENT, "offset"), [0, 1, 2]);
}

#[test]
fn a_quit_an_alarm_or_the_cpu_limit_leaves_a_whole_trace_and_no_orphan_on_host() {
    let command = "sh -c 'ulimit -c 0; echo started >&2; exec cat'";
    for (signal, status) in
        [(Signal::QUIT, 128 + 3), (Signal::ALARM, 128 + 15), (Signal::XCPU, 125)]
    {
        let mut agent = tripline(&format!("trace --format json -e {EVENT} -- {command}")).start();
        agent.wait_for_stderr("started");
        agent.signal(signal);
        agent.wait_for_stdout(r#""type":"summary""#);
        let stat = format!("/proc/{}/stat", agent.pid());
        let has_exited = || fs::read_to_string(&stat).map_or(true, |it| it.contains(") Z "));
        wait_until("it has ended its command", || signal == Signal::XCPU || has_exited());
        Stream::checked(&agent.finish().exits_with(status).stdout);
    }
}

#[test]
fn a_command_that_ignores_sigterm_is_waited_for_and_named_on_host() {
    let command = r#"sh -c 'trap "" TERM; kill -ALRM $PPID; read x; exit 3'"#;
    let mut agent = tripline(&format!("stat -e cs -- {command}")).start();
    agent.wait_for_stderr("which was asked to stop");
    agent.finish().exits_with(3);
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
