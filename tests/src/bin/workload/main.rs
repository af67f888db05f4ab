//! Programs to trace, whose events are known in advance. One subcommand a file.

#![allow(unsafe_code, reason = "workloads make raw system calls and write to fixed addresses")]

mod assorted;

mod lseek;

mod nap;

use clap::Parser;

#[derive(Parser)]
enum Workload {
    /// Use files, sockets, memory, signals, a thread and a child
    Assorted,

    /// Sleep for each number of milliseconds
    Nap(nap::Options),

    /// Seek on a closed descriptor to the offsets 0, 1, 2...
    Lseek(lseek::Options),
}

fn main() -> anyhow::Result<()> {
    match Workload::parse() {
        Workload::Assorted => assorted::run(),

        Workload::Nap(options) => nap::run(&options),

        Workload::Lseek(options) => lseek::run(&options),
    }
}

/// Says `workload: STATE` on standard error, then waits for a line, or the end, of standard input.
fn pause(state: &str) -> std::io::Result<()> {
    eprintln!("workload: {state}");
    std::io::stdin().read_line(&mut String::new()).map(drop)
}
