//! Runs `tripline serve` in a scratch directory, and reads its metrics and files.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::{Run, Running, Signal, tripline, workload_path};

pub struct Service {
    pub process: Running,
    pub directory: TempDir,
    /// Where it serves metrics.
    pub address: String,
}

/// Keeps a test's files in its directory, and its port its own.
const PREAMBLE: &str = "metrics.listen = 0\njson.directory = 'out'\nrecording.directory = 'out'\n\
                        flight.directory = 'out'\n";

impl Service {
    /// Returns once it is ready.
    pub fn start(config: &str) -> Self {
        Self::start_with(config, |_| {})
    }

    pub fn start_with(config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let directory = TempDir::new().expect("the temporary directory is writable");
        fs::write(directory.path().join("a.toml"), [PREAMBLE, config].concat()).unwrap();
        let mut command = tripline("serve --config a.toml");
        adjust(command.current_dir(&directory));
        let mut process = command.start();
        process.wait_for_stderr("ready: ");
        let said = process.stderr();
        let address = said.split("http://").nth(1).and_then(|it| it.split('/').next());
        Self { address: address.expect("it names its address").into(), process, directory }
    }

    /// Returns once it has accepted or refused the new file.
    pub fn reload(&mut self, config: &str) {
        let done = |running: &Running| running.stderr().matches(" captures running;").count();
        let before = done(&self.process);
        fs::write(self.directory.path().join("a.toml"), [PREAMBLE, config].concat()).unwrap();
        self.process.signal(Signal::HUP);
        self.process.wait_for("the reload", |running| done(running) > before);
    }

    /// Stops it as systemd would, and keeps its files.
    pub fn stop(self) -> Files {
        self.process.signal(Signal::TERM);
        let log = self.process.finish().success().stderr;
        Files { directory: self.directory, log }
    }

    pub fn metrics(&self) -> String {
        let (status, body) = get(&self.address, "/metrics");
        assert_eq!(status, 200, "{body}");
        body
    }

    /// See [`sum`].
    pub fn metric(&self, selector: &str) -> f64 {
        sum(&self.metrics(), selector)
    }

    /// A counter that must be there. A cast would turn the NaN of a missing one into 0.
    #[track_caller]
    pub fn count(&self, selector: &str) -> u64 {
        let value = self.metric(selector);
        assert!(value >= 0.0, "there is no {selector}");
        value as u64
    }

    #[track_caller]
    pub fn wait_for_metric(&mut self, selector: &str, holds: impl Fn(f64) -> bool) {
        let address = &self.address;
        self.process.wait_for(selector, |_| holds(sum(&get(address, "/metrics").1, selector)));
    }

    pub fn usage(&self) -> Usage {
        let process = PathBuf::from(format!("/proc/{}", self.process.pid()));
        let list = |name| fs::read_dir(process.join(name)).expect("it is running").flatten();
        // A thread may end after it has been listed.
        let figure = |path: PathBuf, position| -> f64 {
            let Ok(text) = fs::read_to_string(&path) else {
                assert!(
                    !path.with_file_name("").exists() && process.exists(),
                    "cannot read {path:?}"
                );
                return 0.0;
            };
            text.split_whitespace().nth(position).expect("it has that column").parse().unwrap()
        };
        let of_threads = |at| list("task").map(|it| figure(it.path().join("schedstat"), at)).sum();
        let (nanoseconds, wakeups): (f64, f64) = (of_threads(0), of_threads(2));
        let resident = figure(process.join("statm"), 1) * rustix::param::page_size() as f64;
        let (resident_mib, descriptors) = (resident / f64::from(1 << 20), list("fd").count());
        Usage { cpu: nanoseconds / 1e9, wakeups, resident_mib, descriptors }
    }

    /// Those in `out` with this ending, oldest first.
    pub fn files(&self, ending: &str) -> Vec<PathBuf> {
        files(&self.directory, ending)
    }
}

/// The first two are totals over its living threads.
pub struct Usage {
    /// In seconds.
    pub cpu: f64,
    pub wakeups: f64,
    pub resident_mib: f64,
    pub descriptors: usize,
}

/// What a service left behind.
pub struct Files {
    pub directory: TempDir,
    pub log: String,
}

impl Files {
    pub fn files(&self, ending: &str) -> Vec<PathBuf> {
        files(&self.directory, ending)
    }
}

fn files(directory: &TempDir, ending: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory.path().join("out")).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|it| it.path()).collect();
    paths.retain(|path| path.to_string_lossy().ends_with(ending));
    paths.sort();
    paths
}

/// The status and the body. The status is 0 if nothing answers.
pub fn get(address: &str, path: &str) -> (u16, String) {
    let mut response = String::new();
    if let Ok(mut connection) = TcpStream::connect(address) {
        let _ = write!(connection, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n");
        let _ = connection.read_to_string(&mut response);
    }
    let (head, body) = response.split_once("\r\n\r\n").unwrap_or_default();
    (head.split(' ').nth(1).and_then(|it| it.parse().ok()).unwrap_or(0), body.into())
}

/// Adds up the samples that a selector such as `name capture=a fd=3` matches. With none, it is NaN.
pub fn sum(metrics: &str, selector: &str) -> f64 {
    let mut words = selector.split(' ');
    let name = words.next();
    let labels: Vec<_> = words.map(|it| format!("{}\"", it.replacen('=', "=\"", 1))).collect();
    let matching = metrics.lines().filter(|line| {
        line.split(['{', ' ']).next() == name && labels.iter().all(|it| line.contains(it))
    });
    let values = matching.map(|line| line.rsplit(' ').next().unwrap_or("").parse().unwrap());
    values.reduce(|sum: f64, value| sum + value).unwrap_or(f64::NAN)
}

/// A process to scope a capture to, which runs a shell line each time that it is told to.
pub struct Target(pub Running);

impl Target {
    /// The line finds the workload in `$W`.
    pub fn start(line: &str) -> Self {
        let script = format!("while read -r _; do {line}; echo finished; done");
        Self(Command::new("sh").args(["-c", &script]).env("W", workload_path()).start())
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Runs the line to its end.
    pub fn go(&mut self) {
        let done = |running: &Running| running.stdout().matches("finished").count();
        let before = done(&self.0);
        self.0.send_line();
        self.0.wait_for("the line's end", |running| done(running) > before);
    }
}
