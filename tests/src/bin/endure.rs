//! Runs the service through a month of reloads and process churn, without the pauses between them,
//! and fails unless what it holds reaches a plateau.

use anyhow::{Result, ensure};
use clap::Parser;
use tripline_tests::service::{Service, Target};

/// What is measured, and by what share and what amount its peak in the last third of the run may
/// exceed that in the middle third. The files of living processes make the descriptors waver.
const MEASURES: [(&str, f64, f64); 4] = [
    ("MiB resident", 0.05, 0.0),
    ("MiB in the kernel", 0.05, 0.0),
    ("descriptors", 0.0, 4.0),
    ("threads", 0.0, 2.0),
];

/// Needs root, and tripline and workload beside it. Each hour has one reload, which changes one
/// capture, replaces one and keeps two
#[derive(Parser)]
#[command(after_help = "Examples:\n  cargo build --release --workspace && target/release/endure")]
struct Options {
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=3650))]
    days: u32,
    /// How many short-lived programs the traced process runs in each hour
    #[arg(long, default_value_t = 120)]
    programs: u32,
}

fn measure(service: &Service) -> Result<[f64; MEASURES.len()]> {
    let usage = service.usage();
    let threads = std::fs::read_dir(format!("/proc/{}/task", service.process.pid()))?.count();
    let kernel = service.metric("tripline_kernel_memory_bytes") / f64::from(1 << 20);
    Ok([usage.resident_mib, kernel, usage.descriptors as f64, threads as f64])
}

fn main() -> Result<()> {
    let Options { days, programs } = Options::parse();
    let mut churn = Target::start(&format!(
        "i=0; while [ $((i += 1)) -le {programs} ]; do $W lseek --count 200 2>/dev/null; done"
    ));
    let pid = churn.pid();
    let config = |hour: u32| {
        format!(
            "json.quota = '8M'\nrecording.quota = '2M'\n\
             [capture.kept]\npid = {pid}\nevent = 'sched:sched_process_e*'\nspan = 'syscalls:lseek'\n\
             by = 'pid'\nwith = ['exe', 'parents']\njson = true\nrecording = true\nlast = '5s'\n\
             [capture.stacks]\npid = {pid}\nevent = 'sched:sched_process_exit'\ncall-graph = 'fp'\njson = true\n\
             [capture.changed]\npid = {pid}\nevent = ['sched:sched_process_fork', 'syscalls:sys_enter_openat']\n\
             counter = 'page-faults'\njson = true\nrate-limit = {}\n\
             [capture.named-{hour}]\npid = {pid}\nevent = 'sched:sched_process_exit'\nby = 'pid'\n",
            1000 + hour
        )
    };
    let mut service = Service::start(&config(0));
    let mut hours = Vec::new();
    for hour in 1..=24 * days {
        service.reload(&config(hour));
        churn.go();
        let running = service.metric("tripline_capture_state state=running");
        ensure!(running == 4.0, service.process.stderr());
        let values = measure(&service)?;
        if hour % 24 == 0 {
            let started =
                service.metric("tripline_events_total capture=kept event=sched:sched_process_exec");
            let shown =
                MEASURES.iter().zip(values).map(|(it, value)| format!("{value:.1} {}", it.0));
            let shown = Vec::from_iter(shown).join(", ");
            println!("day {}: {hour} reloads, {started} programs: {shown}", hour / 24);
        }
        hours.push(values);
    }
    for (index, (name, share, amount)) in MEASURES.into_iter().enumerate() {
        let peak = |third: &[[f64; 4]]| third.iter().map(|it| it[index]).fold(f64::NAN, f64::max);
        let peaks = Vec::from_iter(hours.chunks(hours.len() / 3).map(peak));
        ensure!(peaks[2] <= peaks[1] * (1.0 + share) + amount, "it grew: {peaks:.1?} {name}");
    }
    println!("a plateau; {}", service.stop().log.lines().last().unwrap_or_default());
    Ok(())
}
