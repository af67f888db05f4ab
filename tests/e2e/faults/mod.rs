//! Whatever goes wrong around it, a trace is exact or marks its gaps.

mod clock;
mod cpus;
mod processes;
mod resources;
mod stalls;

use std::fs;
use std::process::Command;

use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Running, Sequences, Stream, tripline, wait_until, workload};

/// A `workload lseek`, traced by its pid.
struct Traced {
    workload: Running,
    agent: Running,
}

impl Traced {
    /// Lets the workload go once the agent is armed.
    fn start(workload_options: &str, agent_options: &str) -> Self {
        let mut workload = workload(&format!("lseek --wait {workload_options}")).start().ready();
        let agent = tracing(&workload, agent_options).start().armed();
        workload.send_line();
        Self { workload, agent }
    }

    /// Waits for an event, printed from now on, whose line has all these pieces.
    #[track_caller]
    fn wait_for_new(&mut self, pieces: &[&str]) {
        let seen = self.agent.stdout().lines().count();
        let matches = |line: &str| {
            line.contains(r#""type":"event""#) && pieces.iter().all(|piece| line.contains(piece))
        };
        self.agent
            .wait_for(&pieces.join(" "), |agent| agent.stdout().lines().skip(seen).any(matches));
    }

    /// Ends the trace while the workload runs on.
    #[track_caller]
    fn interrupt(self) -> Stream {
        let trace = self.agent.interrupt().trace();
        Sequences::of_seeks(&trace).assert_gaps_marked();
        trace
    }

    /// Waits for the workload's end, and with it the agent's.
    #[track_caller]
    fn finish(self) -> Stream {
        self.workload.finish().success();
        self.agent.finish().trace()
    }
}

fn tracing(target: &Running, options: &str) -> Command {
    tripline(&format!("trace --format json -e {EVENT} {options} -p {}", target.pid()))
}

/// Asserts that each call of each thread is in the trace, or counted as lost in a marked gap.
#[track_caller]
fn assert_accounted(trace: &Stream, threads: usize, calls: u64) {
    let missing = Sequences::of_seeks(trace).ended(threads, calls).assert_gaps_marked();
    assert_eq!(missing, trace.lost(EVENT), "{}", trace.summary());
}

#[track_caller]
fn shell(line: &str) {
    Command::new("sh").args(["-ec", line]).run().success();
}

/// In a guest, where any eBPF program is ours.
#[track_caller]
fn wait_until_nothing_is_loaded() {
    wait_until("no eBPF program is left", || !programs_are_loaded());
}

fn programs_are_loaded() -> bool {
    fs::read_to_string("/proc/kallsyms").unwrap().contains("[bpf]")
}
