//! Programs to trace, whose events are known in advance. One subcommand a file.

#![allow(unsafe_code, reason = "workloads make raw system calls and write to fixed addresses")]

mod assorted;
mod confine;
mod fuse;
mod loops;
mod lseek;
mod map_calls;
mod nap;
mod oddities;
mod timed;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
enum Workload {
    /// Use files, sockets, memory, signals, a thread and a child
    Assorted,

    /// Run a program with fewer privileges
    Confine(confine::Options),

    /// Sleep for each number of milliseconds
    Nap(nap::Options),

    /// Seek on a closed descriptor to the offsets 0, 1, 2...
    Lseek(lseek::Options),
    #[command(flatten)]
    Odd(oddities::Oddity),
    /// Open a file that does not exist
    OpenMissing { count: u32 },
    /// Send a byte to another thread on the same CPU and back, through pipes
    PingPong { count: u32 },
    /// Fork children that exit at once, one after another
    ForkStorm { count: u32 },
    /// Serve a program from a FUSE filesystem, which hangs after a line of input
    Fuse { directory: PathBuf, program: PathBuf },
    /// Look up an element of an eBPF map, for ever
    MapCalls,
    /// Run a command, and say how long it took and how much CPU time it used
    Timed(timed::Options),
}

fn main() -> anyhow::Result<()> {
    match Workload::parse() {
        Workload::Assorted => assorted::run(),

        Workload::Confine(options) => confine::run(&options),

        Workload::Nap(options) => nap::run(&options),

        Workload::Lseek(options) => lseek::run(&options),
        Workload::Odd(oddity) => oddities::run(oddity),
        Workload::OpenMissing { count } => loops::open_missing(count),
        Workload::PingPong { count } => loops::ping_pong(count),
        Workload::ForkStorm { count } => loops::fork_storm(count),
        Workload::Fuse { directory, program } => fuse::run(&directory, &program),
        Workload::MapCalls => map_calls::run(),
        Workload::Timed(options) => timed::run(&options),
    }
}

/// Says `workload: STATE` on standard error, then waits for a line, or the end, of standard input.
fn pause(state: &str) -> std::io::Result<()> {
    eprintln!("workload: {state}");
    std::io::stdin().read_line(&mut String::new()).map(drop)
}
