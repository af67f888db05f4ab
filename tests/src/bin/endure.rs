//! Runs the service through process churn and reloads, and fails if its memory or descriptors grow.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use tripline_tests::service::{Service, Target};

const RELOADS: u32 = 100;
/// The last fifth of the run may take this much more memory than the second, which follows warm-up.
const TOLERANCE: f64 = 1.1;
/// The files of the churning processes are held open while they live, so the count wavers by this.
const FILES_IN_USE: f64 = 4.0;

/// Needs root, and tripline and workload beside it
#[derive(Parser)]
#[command(after_help = "Examples:\n  cargo build --release --workspace && target/release/endure")]
struct Options {
    #[arg(long, default_value_t = 900)]
    seconds: u64,
}

fn main() -> Result<()> {
    let period = Duration::from_secs(Options::parse().seconds) / RELOADS;
    let mut churn = Target::start("while :; do $W lseek --count 200 2>/dev/null; sleep 0.02; done");
    let pid = churn.pid();
    let config = |round: u32| {
        format!(
            "json.quota = '8M'\nrecording.quota = '2M'\n\
             [capture.kept]\npid = {pid}\nevent = 'sched:sched_process_e*'\nspan = 'syscalls:lseek'\n\
             by = 'pid'\nwith = ['exe', 'parents']\njson = true\nrecording = true\nlast = '5s'\n\
             [capture.stacks]\npid = {pid}\nevent = 'sched:sched_process_exit'\ncall-graph = 'fp'\njson = true\n\
             [capture.changed]\npid = {pid}\nevent = ['sched:sched_process_fork', 'syscalls:sys_enter_openat']\n\
             counter = 'page-faults'\njson = true\nrate-limit = {}\n",
            1000 + round
        )
    };
    let mut service = Service::start(&config(0));
    churn.0.send_line();
    let mut usages = Vec::new();
    for round in 1..=RELOADS {
        service.reload(&config(round));
        sleep(period);
        let usage = service.usage();
        ensure!(
            service.metric("tripline_capture_state state=running") == 3.0,
            service.process.stderr()
        );
        let started =
            service.metric("tripline_events_total capture=kept event=sched:sched_process_exec");
        if round % 10 == 0 {
            let (memory, descriptors) = (usage.resident_mib, usage.descriptors);
            println!(
                "{round} reloads, {started} programs: {memory:.1} MiB, {descriptors} descriptors"
            );
        }
        usages.push(usage);
    }
    let peaks = Vec::from_iter(usages.chunks(usages.len() / 5).map(|fifth| {
        let descriptors = fifth.iter().map(|it| it.descriptors as f64).fold(0.0, f64::max);
        (fifth.iter().map(|it| it.resident_mib).fold(0.0, f64::max), descriptors)
    }));
    ensure!(
        peaks[4].0 <= TOLERANCE * peaks[1].0 && peaks[4].1 <= peaks[1].1 + FILES_IN_USE,
        "it grew: {peaks:?}"
    );
    println!("flat; {}", service.stop().log.lines().last().unwrap_or_default());
    Ok(())
}
