//! Child processes that cannot hang a test or outlive it.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::NamedTempFile;

use crate::Stream;

/// Long enough for an emulated guest on a loaded machine: only a hang should reach it.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `condition` holds, and panics with `what` if it never does.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(holds_in_time(condition), "timed out waiting until {what}");
}

fn holds_in_time(mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > TIMEOUT {
            return false;
        }
        sleep((began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
    true
}

/// Runs a [`Command`] with a pipe for its input and its output captured.
pub trait Run {
    fn start(&mut self) -> Running;

    /// Starts it with its standard output going elsewhere, such as a pipe or `/dev/full`.
    fn start_into(&mut self, stdout: impl Into<Stdio>) -> Running;

    /// Runs it to its end.
    #[track_caller]
    fn run(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        Running::spawn(self, None)
    }

    fn start_into(&mut self, stdout: impl Into<Stdio>) -> Running {
        Running::spawn(self, Some(stdout.into()))
    }
}

/// A child in a process group of its own. Dropping it unfinished kills the group.
pub struct Running {
    child: Child,
    command: String,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    #[allow(unsafe_code, reason = "std has no way to set a signal's disposition")]
    fn spawn(command: &mut Command, redirected: Option<Stdio>) -> Self {
        // A shell's background job ignores SIGINT, and would pass that on to a traced command.
        // SAFETY: the default disposition runs no code of ours.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        let (stdout, stderr) = (Capture::new(), Capture::new());
        let child = command
            .stdin(Stdio::piped())
            .stdout(redirected.unwrap_or_else(|| stdout.writer()))
            .stderr(stderr.writer())
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        // The command would otherwise hold a redirected pipe open.
        command.stdout(Stdio::null());
        Self { child, command: format!("{command:?}"), stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the JSON `start` line, after which every event is armed.
    #[track_caller]
    pub fn armed(mut self) -> Self {
        self.wait_for_stdout(r#""type":"start""#);
        self
    }

    /// Waits until a workload given `--wait` has started its threads.
    #[track_caller]
    pub fn ready(mut self) -> Self {
        self.wait_for_stderr("workload: ready");
        self
    }

    #[track_caller]
    pub fn wait_for_stdout(&mut self, text: &str) {
        self.wait_for(text, |running| running.stdout().contains(text));
    }

    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) {
        self.wait_for(text, |running| running.stderr().contains(text));
    }

    /// Polls until `condition` holds. Fails at once if the child exits first.
    #[track_caller]
    pub fn wait_for(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let mut held = false;
        holds_in_time(|| {
            let exited = self.status().is_some();
            held = condition(self);
            held || exited
        });
        assert!(held, "waited in vain for `{what}` from {}\n{}", self.command, self.stderr());
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout.read()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.stderr.read()).into_owned()
    }

    /// Writes a line to its standard input, which lets a waiting workload go on.
    pub fn send_line(&mut self) {
        let stdin = self.child.stdin.as_mut().expect("standard input is a pipe");
        stdin.write_all(b"\n").expect("the child still reads its input");
    }

    /// Signals the child alone, not its group.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the child exists");
    }

    /// Sends SIGINT and waits for the end.
    #[track_caller]
    pub fn interrupt(self) -> Finished {
        self.signal(Signal::INT);
        self.finish()
    }

    /// Closes its standard input and waits for the end.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        self.wait_for_exit();
        Finished {
            command: self.command.clone(),
            status: self.status().expect("it has exited"),
            stdout: self.stdout(),
            stdout_bytes: self.stdout.read(),
            stderr: self.stderr(),
        }
    }

    #[track_caller]
    fn wait_for_exit(&mut self) {
        let exited = holds_in_time(|| self.status().is_some());
        assert!(exited, "{} did not exit\n{}", self.command, self.stderr());
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the child is ours to wait for")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Once the child is reaped, its number may be another's.
        if self.status().is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

/// A file rather than a pipe, so that the child never blocks on it.
struct Capture(NamedTempFile);

impl Capture {
    fn new() -> Self {
        Self(NamedTempFile::new().expect("the temporary directory is writable"))
    }

    fn writer(&self) -> Stdio {
        self.0.as_file().try_clone().expect("a descriptor is free").into()
    }

    fn read(&self) -> Vec<u8> {
        fs::read(self.0.path()).expect("the capture file is readable")
    }
}

pub struct Finished {
    command: String,
    pub status: ExitStatus,
    /// With anything that is not UTF-8 replaced.
    pub stdout: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        let Self { command, status, stderr, .. } = &self;
        assert!(status.code() == Some(code), "{command}: {status}, expected {code}\n{stderr}");
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let Self { command, stderr, .. } = &self;
        assert!(stderr.contains(text), "{command} did not say `{text}`:\n{stderr}");
        self
    }

    /// Its output as a trace, after asserting success, order and balanced counts.
    #[track_caller]
    pub fn trace(self) -> Stream {
        Stream::checked(std::str::from_utf8(&self.success().stdout_bytes).expect("JSON is UTF-8"))
    }
}
