//! What a launched command inherits, and the exit statuses around it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tripline_tests::{Run, Signal, fixture, tripline, tripline_path, wait_until};

const STAT: &str = "stat -e cs --format json";

#[test]
fn the_status_is_the_commands_own() {
    tripline(&format!("{STAT} -- sh -c 'exit 42'")).run().exits_with(42);
    tripline(&format!("{STAT} -- sh -c 'kill -KILL $$'")).run().exits_with(137);
    tripline(&format!("{STAT} -d 10ms -- sleep 600")).run().exits_with(143);
    tripline(&format!("{STAT} -- no-such-program")).run().exits_with(127).says("not found in PATH");
    tripline(&format!("{STAT} -- /proc/version")).run().exits_with(126).says("Permission denied");
    tripline("stat -e mem:0xg -- true").run().exits_with(2).says("mem:0xg\n      ^^^");
}

#[test]
fn an_exec_that_fails_late_is_reported_too() {
    let script = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let write = format!("echo '#!/no/such/interpreter' > {}", script.display());
    // Written by another process, so that no forked test holds it open for writing.
    Command::new("sh").args(["-c", &write]).run().success();
    fs::set_permissions(&script, PermissionsExt::from_mode(0o700)).unwrap();
    let run = tripline(&format!("{STAT} -- {}", script.display())).run().exits_with(127);
    assert_eq!(run.stdout, "");
}

#[test]
fn a_file_that_the_kernel_cannot_run_is_a_script_only_if_it_is_text() {
    let directory = tempfile::tempdir().unwrap();
    let write = r"echo 'exit 7' > text; printf '\177ELF\nexit 7' > damaged; chmod +x text damaged";
    Command::new("sh").args(["-c", write]).current_dir(&directory).run().success();
    let run = |name| tripline(&format!("{STAT} -- ./{name}")).current_dir(&directory).run();
    run("text").exits_with(7);
    run("damaged").exits_with(126).says("Exec format error");
}

#[test]
fn a_command_that_has_not_reached_its_entry_point_dies_with_the_agent() {
    let line = format!("trace -e mem:counter:w -- {} slow-start", fixture("family").display());
    let agent = tripline(&line).start().ready();
    let pid: u32 = agent.stderr().lines().find_map(|it| it.parse().ok()).unwrap();
    agent.signal(Signal::KILL);
    wait_until("it has ended", || fs::read_link(format!("/proc/{pid}/exe")).is_err());
}

#[test]
fn a_command_never_runs_when_its_events_cannot_open() {
    let run = tripline("stat -e software/config=99/ -- echo it ran").run().exits_with(125);
    assert!(!(run.stdout + &run.stderr).contains("it ran"));
}

#[test]
fn limits_signals_and_descriptors_are_as_they_would_be_without_tripline() {
    let show = r#"sh -c 'ulimit -Sn; ulimit -Sl; ls /proc/self/fd; exec grep -E "^Sig(Blk|Ign)" /proc/self/status'"#;
    let under = |wrapper: &str, (ignored, closed): (&str, &str)| {
        let script = format!(
            "trap '' {ignored}; ulimit -Sn 20; ulimit -Sl 16; exec {wrapper} {show} {closed}"
        );
        Command::new("sh").args(["-c", &script]).run().success().stdout
    };
    // More events than the soft limit allows.
    let stat =
        format!("{} stat -o /dev/null -e {} --", tripline_path().display(), ["cs"; 40].join(","));
    for parent in [("INT HUP", ""), ("PIPE XFSZ", "<&- 2>&-")] {
        assert_eq!(under(&stat, parent), under("", parent));
    }
}

#[test]
fn a_signal_reaches_the_command_and_the_counts_are_still_written() {
    let mut running = tripline(&format!("{STAT} -- sh -c 'echo started; exec sleep 600'")).start();
    running.wait_for_stderr("started");
    running.signal(Signal::TERM);
    assert!(running.finish().exits_with(143).stdout.starts_with(r#"{"type":"count","event":"cs""#));
}
