//! Which file and which processes a probe goes into.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;
use tripline::host::kernel::tracefs::Tracefs;
use tripline_tests::guest::{self, Kernel};
use tripline_tests::service::{Service, Target};
use tripline_tests::{Run, fixture, tripline, wait_until};

/// What the fixture's 7 processes and their threads make together.
const CALLS: u64 = 21;

/// A file of its own, which no other test's probes are in.
fn copy() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("probed");
    install(&path);
    (directory, path)
}

/// By another process: a child of this one could hold the file open for writing.
fn install(path: &Path) {
    let _ = fs::remove_file(path);
    Command::new("cp").arg(fixture("probed")).arg(path).run().success();
}

/// The probed instruction, as a new process finds it.
fn code(app: &Path) -> String {
    Command::new(app).arg("code").run().success().stdout
}

fn trace(path: impl AsRef<Path>, scope: &str) -> Command {
    tripline(&format!(
        "trace --format json -e uprobe:{}:target/name=it/ {scope}",
        path.as_ref().display()
    ))
}

#[test]
fn a_probe_is_in_the_scopes_new_tasks_and_in_no_other_process() {
    let (_directory, app) = copy();
    let untouched = code(&app);
    let mut target = Command::new(&app).args(["wait", "exec"]).start().ready();
    let agent = trace(&app, &format!("-p {}", target.pid())).start().armed();
    let is_confined = !matches!(guest::current(), Some(Kernel::V5_10 | Kernel::V6_1));
    assert_eq!(code(&app) == untouched, is_confined);
    assert_eq!(agent.stderr().contains("before Linux 6.12"), !is_confined);
    target.send_line();
    target.finish().success();
    assert_eq!(agent.finish().trace().counts("it")["hits"], 2 * CALLS);
}

#[test]
fn a_probe_on_a_thread_is_in_no_other_process() {
    let (_directory, app) = copy();
    let untouched = code(&app);
    let mut target = Command::new(&app).arg("wait").start().ready();
    let agent = trace(&app, &format!("-t {}", target.pid())).start().armed();
    assert_eq!(code(&app), untouched);
    target.send_line();
    target.finish().success();
    assert_eq!(agent.finish().trace().counts("it")["hits"], 2);
}

#[test]
fn no_definition_outlasts_a_capture_or_the_next_after_a_kill() {
    let (_directory, app) = copy();
    let untouched = code(&app);
    let target = Command::new(&app).arg("wait").start().ready();
    let start = || trace(&app, &format!("--no-inherit -p {}", target.pid())).start().armed();
    let is_defined = |pid| {
        let listed = Tracefs::find().unwrap().read("uprobe_events").unwrap().unwrap();
        listed.contains(&format!(":tripline/p{pid}_"))
    };
    let killed = start();
    let killed_pid = killed.pid();
    assert!(is_defined(killed_pid));
    killed.signal(Signal::KILL);
    killed.finish();
    assert_eq!(code(&app), untouched);
    wait_until("a later capture removes the leftover", || {
        let next = start();
        let pid = next.pid();
        next.interrupt();
        wait_until("a capture removes its own", || !is_defined(pid));
        !is_defined(killed_pid)
    });
}

#[test]
fn a_name_means_the_file_that_the_process_runs() {
    let ((_directory, app), (elsewhere, namesake)) = (copy(), copy());
    let mut target = Command::new(&app).arg("wait").start().ready();
    let scope = format!("-p {}", target.pid());
    let mut bare = trace("probed", &scope).current_dir(&elsewhere).start().armed();
    let unloaded = trace(&namesake, &scope).start().armed();
    install(&app);
    bare.wait_for_stderr("has been replaced");
    let relative = trace("./probed", &scope).current_dir(app.parent().unwrap()).start().armed();
    target.send_line();
    target.finish().success();
    assert_eq!(bare.finish().trace().counts("it")["hits"], CALLS);
    assert_eq!(
        relative.finish().says("That is the one probed").trace().counts("it")["hits"],
        CALLS
    );
    unloaded.finish().says("has not loaded").says(&format!("It has loaded {}", app.display()));
}

#[test]
fn a_probe_follows_upgrades_and_stays_in_the_processes_that_run_the_old_file() {
    let ((directory, app), (_elsewhere, next)) = (copy(), copy());
    let mut old = Command::new(&app).arg("wait").start().ready();
    let mut agent = trace(&app, "-a").start().armed();
    let mut upgrade = |number: usize| {
        fs::rename(&next, &app).unwrap();
        agent.wait_for("the upgrade", |it| it.stderr().matches("is probed too").count() == number);
        Command::new(&app).arg("now").run().success();
        install(&next);
    };
    (1..=3).for_each(&mut upgrade);
    old.send_line();
    old.finish().success();
    // The last file has no such function, so the capture ends in a gap.
    let other = directory.path().join("other");
    Command::new("cp").arg(fixture("crash")).arg(&other).run().success();
    fs::rename(&other, &app).unwrap();
    agent.wait_for_stderr("the new one has no hits: there is no function `target`");
    let stream = agent.interrupt().trace();
    assert_eq!(stream.counts("it")["hits"], 4 * CALLS);
    assert!(stream.gaps("it").len() >= 4, "{:?}", stream.gaps("it"));
}

#[test]
fn the_service_follows_an_upgrade_and_stops_running_when_the_function_is_gone() {
    let ((directory, app), (_elsewhere, next)) = (copy(), copy());
    let mut target = Target::start(&format!("{} now", app.display()));
    let (pid, path) = (target.pid(), app.display());
    let config = format!("[capture.a]\npid = {pid}\nevent = 'uprobe:{path}:target'");
    let mut service = Service::start(&config);
    target.go();
    fs::rename(&next, &app).unwrap();
    service.process.wait_for_stderr("is probed too");
    target.go();
    assert_eq!(service.count("tripline_events_total"), 2 * CALLS);
    service.wait_for_metric("tripline_gaps_total", |it| it >= 1.0);

    let other = directory.path().join("other");
    Command::new("cp").arg(fixture("crash")).arg(&other).run().success();
    fs::rename(&other, &app).unwrap();
    service.wait_for_metric("tripline_capture_state state=disabled", |it| it == 1.0);
}

#[test]
fn an_upgrade_just_before_the_end_is_a_gap_on_host() {
    let ((_directory, app), (_elsewhere, next)) = (copy(), copy());
    let script = format!("mv {} {app}; {app} now", next.display(), app = app.display());
    let stream = trace(&app, &format!("-- sh -c '{script}'")).run().trace();
    assert_eq!(stream.gaps("it").len(), 1);
}

#[test]
fn a_name_means_the_launched_program_and_is_refused_if_it_has_two_meanings() {
    let ((directory, app), (elsewhere, _)) = (copy(), copy());
    let launched =
        trace("probed", &format!("-- {} now", app.display())).current_dir(&elsewhere).run();
    assert_eq!(launched.trace().counts("it")["hits"], CALLS);
    let mut ambiguous = trace("probed", "-- /bin/sh -c probed");
    ambiguous
        .current_dir(&elsewhere)
        .env("PATH", directory.path())
        .run()
        .exits_with(125)
        .says("may mean");
}

#[test]
fn a_setgid_program_has_all_its_hits() {
    let (_directory, app) = copy();
    chown(&app, None, Some(65534)).unwrap();
    fs::set_permissions(&app, fs::Permissions::from_mode(0o2755)).unwrap();
    let stream =
        trace(&app, &format!("-- sh -c '{} now'", app.display())).run().says("setuid").trace();
    assert_eq!(stream.counts("it")["hits"], CALLS);
}

#[test]
fn a_probe_that_a_setgid_program_removes_marks_a_gap_and_comes_back_on_host() {
    let (directory, app) = copy();
    let shell = directory.path().join("sh");
    Command::new("install").args(["-g65534", "-m2755", "/bin/sh"]).arg(&shell).run().success();
    let script = format!("{} -c \"read _; {} now\"", shell.display(), app.display());
    let mut agent = trace(&app, &format!("-- sh -c '{script}'")).start().armed();
    agent.wait_for_stderr("a setuid program has run");
    agent.send_line();
    let stream = agent.finish().trace();
    assert_eq!((&stream.counts("it")["hits"], stream.gaps("it").len()), (&CALLS.into(), 1));
}
