//! Whose events are in a trace.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::process::Command;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::{EVENT, FIRST_FD};
use tripline_tests::{Run, Stream, tripline, tripline_path, wait_until, workload, workload_path};

fn trace(options: &str) -> Stream {
    tripline(&format!("trace --format json -e {EVENT} {options}")).run().trace()
}

fn distinct(trace: &Stream, key: &str) -> BTreeSet<u64> {
    trace.events(EVENT).iter().map(|event| event[key].as_u64().unwrap()).collect()
}

/// The calls of `workload lseek`, without those of shells.
fn seeks(trace: &Stream) -> usize {
    trace.integers(EVENT, "fd").iter().filter(|&&fd| fd >= FIRST_FD.into()).count()
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).env("T", tripline_path()).env("W", workload_path());
    command
}

#[test]
fn a_command_covers_its_threads_and_children_and_no_stranger() {
    let _stranger = workload("lseek --count 1000000 --rate 2000").start();
    let script = format!("sh -c '{} lseek --count 5 --threads 3; true'", workload_path().display());
    assert_eq!(seeks(&trace(&format!("-- {script}"))), 15);
    assert_eq!(seeks(&trace(&format!("--no-inherit -- {script}"))), 0);
}

#[test]
fn a_process_is_traced_with_its_threads_until_it_ends() {
    let mut target = workload("lseek --count 10 --threads 3 --wait").start().ready();
    let threads = fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap().flatten();
    let tid: u64 =
        threads.map(|it| it.file_name().to_str().unwrap().parse().unwrap()).max().unwrap();
    let start =
        |scope| tripline(&format!("trace --format json -e {EVENT} {scope}")).start().armed();
    let (process, thread) = (start(format!("-p {}", target.pid())), start(format!("-t {tid}")));
    target.send_line();
    let (process, thread) = (process.finish().trace(), thread.finish().trace());
    assert_eq!((seeks(&process), distinct(&process, "tid").len()), (30, 3));
    assert_eq!(distinct(&process, "pid"), [target.pid().into()].into());
    assert_eq!((seeks(&thread), distinct(&thread, "tid")), (10, [tid].into()));
}

#[test]
fn a_commands_exec_is_in_scope_when_another_tool_opened_that_tracepoint_first() {
    let exec = "sched:sched_process_exec";
    let first = tripline(&format!("trace --format json -e {exec} -- cat")).start().armed();
    assert_eq!(trace(&format!("-e {exec} -- true")).events(exec).len(), 1);
    first.finish().success();
}

#[test]
fn only_the_chosen_cpus_count() {
    let mut target = workload("lseek --count 40 --hop --wait").start().ready();
    let command = format!("trace --format json -e {EVENT} -C 1 -p {}", target.pid());
    let agent = tripline(&command).start().armed();
    target.send_line();
    assert_eq!(distinct(&agent.finish().trace(), "cpu"), [1].into());
}

#[test]
fn scope_and_name_survive_an_exec_by_a_second_thread() {
    let exit = "sched:sched_process_exit";
    let script = format!("sh -c 'exec {} lseek --count 2'", workload_path().display());
    let trace = trace(&format!("-e {exit} -- workload thread-exec -- {script}"));
    assert_eq!(seeks(&trace), 2);
    assert_eq!(trace.events(exit).last().unwrap()["comm"], "workload");
}

fn assert_woken_from_outside(trace: &Stream, pid: u32) {
    let about = |event, field| {
        let events = trace.events(event).into_iter();
        events.filter(|it| it["fields"][field] == pid && it["tid"] != pid).collect::<Vec<_>>()
    };
    let waker = std::process::id();
    assert!(
        about("sched:sched_waking", "pid").iter().any(|it| it["pid"] == waker),
        "{:?}",
        trace.lines
    );
    assert!(!about("sched:sched_switch", "next_pid").is_empty());
}

fn wait_until_asleep(pid: u32) {
    let stat = format!("/proc/{pid}/stat");
    wait_until("it sleeps", || fs::read_to_string(&stat).unwrap().contains(") S "));
}

#[test]
fn a_wakeup_by_an_outsider_and_the_switch_to_it_are_in_the_trace() {
    let mut target = workload("lseek --count 1 --wait").start().ready();
    let command =
        format!("trace --format json -e sched:sched_waking,sched:sched_switch -p {}", target.pid());
    let agent = tripline(&command).start().armed();
    wait_until_asleep(target.pid());
    target.send_line();
    assert_woken_from_outside(&agent.finish().trace(), target.pid());
}

#[test]
fn ids_are_those_of_the_agents_pid_namespace() {
    let agent = format!("$T trace --format json -e {EVENT} -e sched:sched_switch");
    let inside = shell(&format!("unshare -pf --mount-proc {agent} -- $W lseek --count 4 --hop"))
        .run()
        .trace();
    assert_eq!((seeks(&inside), distinct(&inside, "pid")), (4, [2].into()));
    assert!(inside.events("sched:sched_switch").iter().any(|it| it["pid"] == 0), "no switch to it");

    let outside = shell(&format!("{agent} -- unshare -pf $W lseek --count 4")).run().trace();
    assert_eq!(seeks(&outside), 4);
    assert!(distinct(&outside, "pid").iter().all(|&pid| pid > 2));
}

#[test]
fn a_time_namespace_shifts_nothing_on_host() {
    for offset in [100_000, -1] {
        let agent = format!("unshare -Tf --monotonic={offset} $T trace --format json -e {EVENT}");
        let mut target = workload("lseek --count 50 --hop --stamp --wait --linger").start().ready();
        let mut agent = shell(&format!("{agent} -p {}", target.pid())).start().armed();
        target.send_line();
        agent.wait_for("every event", |agent| agent.stdout().matches("offset").count() == 50);
        target.finish();
        let trace = agent.finish().trace();
        let times = trace
            .events(EVENT)
            .into_iter()
            .map(|it| (it["fields"]["offset"].as_u64(), it["ts"].as_u64()));
        assert!(times.flat_map(|(before, ts)| [before, ts]).is_sorted());
    }
}

#[test]
fn guest_a_cgroup_covers_later_descendants_and_wakeups_from_outside() {
    guest::on(&[Kernel::V5_10, Kernel::V7_3], || {
        let (group, id) = ("/sys/fs/cgroup/app", "ab".repeat(32));
        fs::create_dir(group).unwrap();
        let events = format!("{EVENT},sched:sched_waking,sched:sched_switch");
        let agent =
            tripline(&format!("trace --format json -e {events} --cgroup /app --with cgroup"))
                .start()
                .armed();
        let mut target = workload("lseek --count 5 --threads 2 --wait").start().ready();
        fs::create_dir(format!("{group}/docker-{id}.scope")).unwrap();
        fs::write(format!("{group}/docker-{id}.scope/cgroup.procs"), target.pid().to_string())
            .unwrap();
        workload("lseek").run().success();
        let pid = target.pid();
        wait_until_asleep(pid);
        target.send_line();
        target.finish().success();
        let trace = agent.interrupt().trace();
        assert_eq!(seeks(&trace), 10);
        assert_woken_from_outside(&trace, pid);
        assert_eq!(trace.events(EVENT)[0]["cgroup"], format!("/app/docker-{id}.scope"));
        assert_eq!(trace.events(EVENT)[0]["container"], id);
    });
}

#[test]
fn guest_everything_is_traced_but_the_agent_and_its_readers() {
    guest::on(&[Kernel::V6_12], || {
        let reader = "while read -r line; do echo \"$line\"; done";
        let agent = format!(
            "$T trace -a --format json -e {EVENT},syscalls:sys_enter_read,syscalls:sys_enter_write"
        );
        let script = format!("{agent} -- sh -c '$W lseek --count 3; sleep 1' | cat | {reader}");
        let finished = shell(&script).run().says("not tracing what reads this output: ");
        let trace = finished.trace();
        assert_eq!(seeks(&trace), 3);
        let events = trace.of_type("event");
        assert!(
            events
                .iter()
                .all(|it| it["comm"] != "cat" && !it["comm"].to_string().contains("tripline-"))
        );
        assert!(trace.events("syscalls:sys_enter_write").len() < 20, "the output fed back");
    });
}

#[test]
fn guest_output_to_a_terminal_does_not_feed_back() {
    guest::on(&[Kernel::V6_12], || {
        shell("mkdir -p /dev/pts; mount -t devpts devpts /dev/pts || true").run().success();
        let master =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&master).unwrap();
        let terminal = ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        let filter = "--filter 'next_comm ~ kworker/u*'";
        let agent = tripline(&format!("trace -a -d 3s -e sched:sched_switch {filter}"))
            .start_into(terminal);
        let mut text = Vec::new();
        // It ends with an error when the agent closes the terminal.
        let _ = fs::File::from(master).read_to_end(&mut text);
        agent.finish().success();
        let switches = String::from_utf8_lossy(&text).matches("next_comm=").count();
        assert!((1..60).contains(&switches), "{switches} switches to the terminal's worker");
    });
}

#[test]
fn guest_a_glob_attaches_every_tracepoint_that_the_kernel_allows() {
    guest::on(&[Kernel::V6_12], || {
        let events = "/sys/kernel/tracing/kprobe_events";
        fs::write(events, "p:sched/not_a_tracepoint do_exit").unwrap();
        let finished = tripline("trace --format json -e sched:* -- true").run();
        let trace = finished
            .says("passing over 1 that the kernel will not attach: sched:not_a_tracepoint")
            .trace();
        assert_eq!(trace.events("sched:sched_process_exec").len(), 1);
        tripline("trace -e sched:not_a_tracepoint -- true").run().exits_with(125);
    });
}
