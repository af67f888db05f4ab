//! Times a command from inside its tracer, so that the tracer's start and end do not count.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use wait4::Wait4;

#[derive(clap::Args)]
pub struct Options {
    /// The group id to run it with
    #[arg(long)]
    group: u32,
    #[arg(required = true, last = true)]
    command: Vec<String>,
}

pub fn run(Options { group, command }: &Options) -> Result<()> {
    let began = Instant::now();
    let mut program = Command::new(&command[0]);
    let ended = program.args(&command[1..]).gid(*group).stdout(Stdio::null()).spawn()?.wait4()?;
    let (wall, cpu) = (began.elapsed(), ended.rusage.utime + ended.rusage.stime);
    ensure!(ended.status.success(), "{command:?}: {}", ended.status);
    // In one write, because the tracer may be writing too.
    let report = format!("timed: wall_ns {}\ntimed: cpu_ns {}\n", wall.as_nanos(), cpu.as_nanos());
    eprint!("{report}");
    Ok(())
}
