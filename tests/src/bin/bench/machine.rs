//! Runs command lines in a scratch directory and reports what they cost.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, WaitOptions, waitpid};
use tempfile::TempDir;
use tripline_tests::service::Target;
use wait4::Wait4;

/// The file that a command's standard output goes to.
pub const OUTPUT: &str = "output";

pub struct Machine {
    scratch: TempDir,
    verbose: bool,
    shrink: u32,
}

/// Times are in nanoseconds.
#[derive(Debug)]
pub struct Cost {
    pub wall: f64,
    /// Of the command and its descendants, less that of a [`timed`] program among them.
    pub cpu: f64,
    /// Of the largest process.
    pub peak_mib: f64,
    /// How long the [`timed`] program ran; NaN if there was none.
    pub traced: f64,
}

/// The group that marks [`timed`] programs and their children, for tools that cannot follow forks.
pub fn traced_group() -> u32 {
    1 << 30 | std::process::id()
}

/// Wraps a command line so that its own time is told apart from its tracer's.
pub fn timed(line: &str) -> String {
    format!("workload timed --group {} -- {line}", traced_group())
}

/// The figure that follows `key` in what a [`timed`] program said.
fn reported(errors: &str, key: &str) -> Option<f64> {
    errors.split_once(key)?.1.lines().next()?.parse().ok()
}

/// Tripline leaves its tracepoints to a process that closes them after its exit. Until that is done
/// they still cost every task time, and hold the kernel's lock on events.
pub fn wait_for_closers() -> Result<()> {
    for task in fs::read_dir("/proc/self/task")? {
        for pid in fs::read_to_string(task?.path().join("children"))?.split_whitespace() {
            if fs::read_to_string(format!("/proc/{pid}/comm"))? == "tripline-close\n" {
                waitpid(Pid::from_raw(pid.parse()?), WaitOptions::empty())?;
            }
        }
    }
    Ok(())
}

/// A [`timed`] program's time with no tracer.
#[derive(Clone, Copy)]
pub struct Baseline {
    /// Of three runs. A slow one, from cold caches or a busy neighbour, would flatter the cheapest
    /// tool.
    pub fastest: f64,
    /// How much longer the middle one took.
    pub noise: f64,
}

/// A [`timed`] program that waits for a tracer to attach to it.
pub struct Waiting {
    target: Target,
    report: PathBuf,
}

impl Waiting {
    pub fn pid(&self) -> u32 {
        self.target.pid()
    }

    /// Runs it, and returns how long it took.
    pub fn run(&mut self) -> Result<f64> {
        wait_for_closers()?;
        self.target.go();
        reported(&fs::read_to_string(&self.report)?, "timed: wall_ns ").context("it was not timed")
    }
}

impl Machine {
    pub fn new(verbose: bool, shrink: u32) -> Result<Self> {
        Ok(Self { scratch: TempDir::with_prefix("tripline-bench")?, verbose, shrink })
    }

    /// How much work to do, where a real run does `count`.
    pub fn sized(&self, count: u32) -> u32 {
        count.div_ceil(self.shrink)
    }

    /// Removes what is large, whose writing to the disk would disturb the next experiment.
    pub fn tidy(&self) {
        for name in [OUTPUT, "perf.data", "perf.data.old", "a.tl"] {
            let _ = fs::remove_file(self.path(name));
        }
    }

    /// A file in the scratch directory, which lasts through all the runs of an experiment.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// A command to run in the scratch directory. Words split as in a shell, but none is involved.
    pub fn command(&self, line: &str) -> Result<Command> {
        wait_for_closers()?;
        let words = shlex::split(line).context("unbalanced quotes")?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&self.scratch).stdin(Stdio::null());
        // perf would otherwise keep copies of binaries in the real one.
        command.env("HOME", self.scratch.path());
        Ok(command)
    }

    /// Runs a command to its successful end, with its output in [`OUTPUT`].
    pub fn run(&self, line: &str) -> Result<Cost> {
        // A new file: truncating one makes ext4 write it out on close, and the writing disturbs.
        let _ = fs::remove_file(self.path(OUTPUT));
        let mut command = self.command(line)?;
        command.stdout(File::create(self.path(OUTPUT))?).stderr(File::create(self.path("errors"))?);
        let began = Instant::now();
        let ended = command.spawn().with_context(|| format!("cannot run {line}"))?.wait4()?;
        let wall = began.elapsed().as_nanos() as f64;

        let errors = String::from_utf8_lossy(&fs::read(self.path("errors"))?).into_owned();
        ensure!(ended.status.success(), "{line}: {}\n{errors}", ended.status);
        let reported = |key| reported(&errors, key);
        let cost = Cost {
            wall,
            cpu: (ended.rusage.utime + ended.rusage.stime).as_nanos() as f64
                - reported("timed: cpu_ns ").unwrap_or(0.0),
            peak_mib: ended.rusage.maxrss as f64 / f64::from(1 << 20),
            traced: reported("timed: wall_ns ").unwrap_or(f64::NAN),
        };
        if self.verbose {
            eprintln!("$ {line}\n{errors}{cost:?}\n");
        }
        Ok(cost)
    }

    pub fn untraced(&self, program: &str) -> Result<Baseline> {
        let run = || self.run(program).map(|cost| cost.traced);
        let mut times = [run()?, run()?, run()?];
        times.sort_by(f64::total_cmp);
        Ok(Baseline { fastest: times[0], noise: times[1] - times[0] })
    }

    pub fn waiting(&self, program: &str) -> Waiting {
        let report = self.path("timed");
        Waiting { target: Target::start(&format!("{program} 2>{}", report.display())), report }
    }

    /// The hardware, the kernel and the tools' versions.
    pub fn describe(&self) -> Result<String> {
        let first_line = |line: &str| -> Result<String> {
            self.run(line)?;
            Ok(fs::read_to_string(self.path(OUTPUT))?.lines().next().unwrap_or("").to_owned())
        };
        let versions = ["tripline", "perf", "bpftrace", "gdb"]
            .map(|tool| first_line(&format!("{tool} --version")));
        Ok(format!(
            "{} CPUs ({}), Linux {}; {}.",
            std::thread::available_parallelism()?,
            first_line("sed -n 's/^model name.*: //p' /proc/cpuinfo")?,
            first_line("sh -c 'uname -r | cut -d- -f1'")?,
            versions.into_iter().collect::<Result<Vec<_>>>()?.join(", ")
        ))
    }
}
