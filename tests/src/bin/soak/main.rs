//! Pushes mixed events through a live trace for minutes, stalling the agent and its reader at
//! random, and checks every line. `scripts/soak` builds and starts it.

mod audit;

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rustix::process::{Pid, Signal, kill_process};
use tripline_tests::lseek::{EVENT, WATCH};
use tripline_tests::{tripline, workload_path};

use crate::audit::Audit;

const EXAMPLES: &str = "Examples:
  scripts/soak
  scripts/soak --events 50000000 --seed 7";

/// Check order, sequence numbers, counts and memory through a long trace with random stalls
#[derive(Parser)]
#[command(name = "scripts/soak", after_help = EXAMPLES)]
struct Cli {
    /// System call events to make; scheduler, timer and watch events come on top
    #[arg(long, default_value_t = 1_000_000_000)]
    events: u64,
    /// The most to make in a second
    #[arg(long, default_value_t = 2_000_000)]
    rate: u64,
    /// Chooses the stalls
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// They make the flood, with an entry and an exit for each call.
const THREADS: u64 = 2;
/// One more process hops between CPUs and writes to a watched word, this many times more rarely.
const HOPPER_SHARE: u64 = 500;
const LINES_BETWEEN_STALLS: u64 = 5_000_000;
const LONGEST_STALL_MS: u64 = 400;
const MEMORY_LIMIT_MIB: u64 = 64;

fn main() -> Result<()> {
    let cli = Cli::parse();
    let [calls, rate] = [cli.events, cli.rate].map(|events| events.div_ceil(2 * THREADS));
    let [hops, hop_rate] = [calls, rate].map(|calls| calls.div_ceil(HOPPER_SHARE));
    let seek = format!("{} lseek", workload_path().display());
    let mut agent = tripline(&format!(
        "trace --format json -e {EVENT},syscalls:sys_exit_lseek,{WATCH} \
         -e sched:sched_switch,sched:sched_waking,timer:hrtimer_expire_entry -- sh -c \
         '{seek} --threads {THREADS} --count {calls} --rate {rate} & \
          {seek} --hop --write --count {hops} --rate {hop_rate}; wait'"
    ))
    .stdout(Stdio::piped())
    .spawn()?;
    let pipe = agent.stdout.take().context("no pipe")?;
    rustix::pipe::fcntl_setpipe_size(&pipe, 1 << 20)?;
    let mut pipe = BufReader::with_capacity(1 << 16, pipe);

    let (began, mut random) = (Instant::now(), fastrand::Rng::with_seed(cli.seed));
    let (mut audit, mut line) = (Audit::default(), Vec::new());
    let (mut until_stall, mut resident) = (0, Vec::new());
    while pipe.read_until(b'\n', &mut line)? > 0 {
        audit.line(&line).with_context(|| String::from_utf8_lossy(&line).into_owned())?;
        line.clear();
        if until_stall == 0 {
            until_stall = random.u64(1..2 * LINES_BETWEEN_STALLS);
            stall(&agent, &mut random)?;
            resident.extend(peak_mib(&agent));
        }
        until_stall -= 1;
    }
    ensure!(agent.wait()?.success(), "the agent failed");

    println!("{}", audit.finish(THREADS * calls + hops, hops)?);
    let (midway, peak) = (resident[resident.len() / 2], resident[resident.len() - 1]);
    println!("{} stalls in {:.0?}", resident.len(), began.elapsed());
    println!("peak memory {midway} MiB midway, {peak} MiB at the end");
    ensure!(peak <= MEMORY_LIMIT_MIB, "memory passed {MEMORY_LIMIT_MIB} MiB");
    Ok(())
}

/// Stops reading for a while, and half the time stops the agent too.
fn stall(agent: &Child, random: &mut fastrand::Rng) -> Result<()> {
    if random.bool() {
        kill_process(Pid::from_child(agent), Signal::STOP)?;
    }
    sleep(Duration::from_millis(random.u64(..LONGEST_STALL_MS)));
    Ok(kill_process(Pid::from_child(agent), Signal::CONT)?)
}

/// `None` once it has exited.
fn peak_mib(agent: &Child) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", agent.id())).ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? >> 10)
}
