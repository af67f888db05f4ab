//! `tripline stat` on workloads whose counts are known.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::{EVENT, WATCH};
use tripline_tests::{Finished, Run, Running, Signal, Stream, fixture, perf, tripline, workload};

const OUR_SEEKS: &str = "-e syscalls:sys_enter_lseek --filter 'fd >= 1000'";

fn stat(arguments: &str) -> Command {
    tripline(&format!("stat --format json {arguments}"))
}

fn counts(finished: Finished) -> Vec<Value> {
    Stream::parse(&finished.success().stdout).lines
}

fn values(finished: Finished) -> Vec<u64> {
    counts(finished)
        .iter()
        .map(|count| count["value"].as_u64().unwrap_or_else(|| panic!("{count}")))
        .collect()
}

fn counting(arguments: &str) -> Running {
    let mut running = stat(&format!("-v {arguments}")).start();
    running.wait_for_stderr("counting\n");
    running
}

#[test]
fn a_command_is_counted_with_its_threads_unless_told_otherwise() {
    let run = |options| {
        let line = format!(
            "{OUR_SEEKS} -e '{{dummy,{WATCH}u}}' {options} -- workload lseek --count 50 --threads 3 --write"
        );
        values(stat(&line).run())
    };
    assert_eq!(run(""), [150, 0, 150]);
    assert_eq!(run("--no-inherit"), [50, 0, 50]);
}

#[test]
fn a_running_process_is_counted_until_it_ends() {
    let mut target = workload("lseek --count 50 --threads 3 --wait --hop").start().ready();
    let pid = target.pid();
    let scopes = [format!("-p {pid}"), format!("-t {pid}"), format!("-p {pid} -C 0,1")];
    let counters = scopes.map(|scope| counting(&format!("{OUR_SEEKS} {scope}")));
    target.send_line();
    target.finish().success();
    let [process, thread, on_cpus] = counters.map(|counter| counts(counter.finish()).remove(0));
    assert_eq!((&process["value"], &thread["value"]), (&150.into(), &50.into()));
    assert_eq!(on_cpus["value"], on_cpus["raw"], "time on other CPUs is not multiplexing");
}

#[test]
fn variables_are_counted_by_name() {
    let program = fixture("watched");
    let line = |mode| format!("-e mem:counter:wu -- {} {mode}", program.display());
    assert_eq!(values(stat(&line("70")).run()), [70]);
    stat(&line("70").replace("counter", "missing")).run().exits_with(125).says("mem:missing");

    let mut target = Command::new(&program).arg("threads").start().ready();
    let counter = counting(&format!("-e mem:counter:wu -p {}", target.pid()));
    target.send_line();
    target.finish().exits_with(7);
    assert_eq!(values(counter.finish()), [300]);
}

#[test]
fn a_refused_event_has_a_reason_and_the_others_are_counted() {
    let run = stat("-e '{software/config=99/,faults}' -- true")
        .run()
        .says("refused by: the software driver");
    let [refused, faults] = &counts(run)[..] else { panic!("two lines") };
    assert_eq!(refused["value"], Value::Null);
    assert_eq!(refused["reason"], "the software PMU has no event with config 0x63");
    assert!(faults["value"].as_u64() > Some(0), "{faults}");
}

#[test]
fn a_sleeping_process_is_not_counted_rather_than_zero() {
    let target = workload("lseek --wait").start().ready();
    target.signal(Signal::STOP);
    let state = || fs::read_to_string(format!("/proc/{}/stat", target.pid())).unwrap();
    tripline_tests::wait_until("it stops", || state().contains(") T "));
    // It may still be on its way off the CPU.
    tripline_tests::wait_until("a count without a value", || {
        let count = counts(stat(&format!("-e faults -d 1ms -p {}", target.pid())).run()).remove(0);
        count["value"].is_null() && count["reason"] == "nothing in scope ran"
    });
}

#[test]
fn a_filter_means_what_it_does_in_a_trace_or_is_refused() {
    let filtered = |event: &str, filter: &str| {
        stat(&format!("--filter '{filter}' -e {event} -e dummy -- workload lseek --count 20")).run()
    };
    let ours = "fd == 1000 && task.comm ~ \"work*\" && !(offset == 3 || offset & 0x10)";
    assert_eq!(values(filtered(EVENT, ours)), [15, 0]);
    assert_eq!(values(filtered("syscalls:sys_exit_lseek", "ret == -EBADF")), [20, 0]);
    assert_eq!(values(filtered(EVENT, "fd >= 1000 && offset > -1")), [20, 0]);
    filtered("syscalls:sys_enter_openat", "filename ~ \"/*\"")
        .exits_with(125)
        .says("cannot test a string");
    filtered(EVENT, "comm == a").exits_with(2).says("dummy is not one");
}

#[test]
fn intervals_add_up_to_the_whole() {
    let lines =
        counts(stat(&format!("{OUR_SEEKS} -I 10 -- workload lseek --count 40 --rate 400")).run());
    assert!(lines.len() > 1 && lines.is_sorted_by_key(|line| line["interval"].as_f64()));
    assert_eq!(lines.iter().filter_map(|line| line["value"].as_u64()).sum::<u64>(), 40);
}

#[test]
fn repeats_are_averaged_in_the_columns_of_perf() {
    let run =
        tripline(&format!("stat -x ';' -r 3 -e {WATCH}u -- workload lseek --count 9 --write"))
            .run()
            .success();
    assert_eq!(run.stderr.matches("elapsed_ns").count(), 3);
    let cells: Vec<_> = run.stdout.trim_end().split(';').collect();
    assert_eq!(
        [cells[0], cells[2], cells[3], cells[5]],
        ["9", &format!("{WATCH}u"), "0.00%", "100.00"]
    );
}

#[test]
fn the_default_table_has_derived_figures_and_times() {
    let run = tripline("stat -v -- true").run().success();
    for text in
        ["stats for 'true'", "msec task-clock", "CPUs utilized", "/sec", "cycles", "seconds sys"]
    {
        assert!(run.stdout.contains(text), "no {text:?} in {}", run.stdout);
    }
    let raw: Vec<_> =
        run.stderr.lines().filter_map(|line| line.strip_prefix("page-faults: ")).collect();
    assert!(
        matches!(raw[..], [line] if line.split(' ').filter_map(|it| it.parse::<u64>().ok()).count() == 3),
        "{raw:?}"
    );
}

#[test]
fn a_mistake_leaves_the_output_file_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "earlier").unwrap();
    stat(&format!("-e cylces -o {} -- true", file.path().display()))
        .run()
        .exits_with(125)
        .says("did you mean cycles?");
    assert_eq!(fs::read_to_string(&file).unwrap(), "earlier");
    stat("-o /dev/full -e cs -- true").run().exits_with(125).says("No space left");
    stat("-e sched_switch -- true").run().exits_with(125).says("did you mean sched:sched_switch?");
    stat("-A -- true").run().exits_with(2).says("needs -a");
    stat(&format!("-e {WATCH}")).run().exits_with(2).says("give a command, -p or -a");
    stat(&format!("-e {EVENT} --filter 'nope == 1' -- true"))
        .run()
        .exits_with(125)
        .says("has no field \"nope\"; it has fd");
}

#[test]
fn counts_equal_those_of_perf_in_a_guest() {
    guest::Guest::new(Kernel::V6_12).with_perf().test(|| {
        let events = format!(
            "raw_syscalls:sys_enter,raw_syscalls:sys_exit,sched:sched_process_exe*,{EVENT},{WATCH}"
        );
        let line = format!("stat -x , -e {events} -- workload lseek --count 77 --write");
        let columns = |text: &str| -> Vec<_> {
            let rows = text.lines().filter(|line| line.contains(','));
            rows.map(|row| row.split(',').next().unwrap().parse::<u64>().unwrap()).collect()
        };
        let ours = columns(&tripline(&line).run().success().stdout);
        assert_eq!(ours, columns(&perf(&line).run().success().stderr));
        assert_eq!(ours[2..], [1, 77, 77]);
    });
}

#[test]
fn cpus_and_cgroups_are_counted_apart_in_a_guest() {
    guest::on(&[Kernel::V6_12], || {
        let seek_on_2 = "-- taskset 4 workload lseek --count 30";
        let run = stat(&format!("-v -A -C 0,2 {OUR_SEEKS} {seek_on_2}")).run();
        let run = run
            .says(&format!("{EVENT}: 2: 30 "))
            .says(&format!("{EVENT}: 0: 0 "))
            .says(&format!("{EVENT}: 30 "));
        let by_cpu: Vec<_> =
            counts(run).iter().map(|it| (it["cpu"].as_u64(), it["value"].as_u64())).collect();
        assert_eq!(by_cpu, [(Some(0), Some(0)), (Some(2), Some(30))]);
        assert_eq!(values(stat(&format!("-a {OUR_SEEKS} {seek_on_2}")).run()), [30]);

        fs::create_dir_all("/sys/fs/cgroup/outer/inner").unwrap();
        let refusal =
            stat("--cgroup /outer -e cs -- true").run().says("lacks the perf_event controller");
        Command::new("sh").args(["-c", refusal.stderr.split('`').nth(1).unwrap()]).run().success();
        assert_eq!(values(stat(&format!("--cgroup / {OUR_SEEKS} {seek_on_2}")).run()), [30]);
        let script = "workload lseek --count 7; echo $$ > /sys/fs/cgroup/outer/inner/cgroup.procs; workload lseek --count 11";
        assert_eq!(
            values(stat(&format!("--cgroup /outer {OUR_SEEKS} -- sh -c '{script}'")).run()),
            [11]
        );
        assert_eq!(values(stat("-e kprobe:do_exit --no-inherit -- true").run()), [1]);
    });
}

/// The arm64 guest's emulated PMU has 7 counters, each of which can count cycles.
#[cfg(target_arch = "aarch64")]
mod hardware {
    use super::*;

    const BUSY: &str = "-- workload lseek --count 200000";

    #[test]
    fn too_many_events_take_turns_and_are_scaled() {
        let lines = counts(stat(&format!("-e {} {BUSY}", ["cycles"; 14].join(","))).run());
        assert_eq!(lines.len(), 14);
        for line in lines {
            let [value, raw, enabled, running] = ["value", "raw", "enabled", "running"]
                .map(|key| u128::from(line[key].as_u64().unwrap()));
            assert!(raw > 0 && running < enabled, "{line}");
            assert_eq!(value, raw * enabled / running, "{line}");
        }
    }

    #[test]
    fn a_group_that_cannot_be_scheduled_is_explained() {
        let group = |size| format!("-e '{{{}}}'", vec!["cycles"; size].join(","));
        let run = stat(&format!("{} -- true", group(8)))
            .run()
            .says("driver")
            .says("cannot be scheduled with the 7");
        assert!(counts(run.says("fix: move cycles out of the group"))[7]["value"].is_null());
        assert_eq!(values(stat(&format!("{} -e r11 -- true", group(1))).run()).len(), 2);
        tripline(&format!("doctor {} -e cycles", group(7))).run().success();
    }

    #[test]
    fn an_event_that_this_cpu_lacks_is_blamed_on_its_driver() {
        stat("-e ref-cycles -- true")
            .run()
            .exits_with(125)
            .says("driver")
            .says("no counter for that event");
    }
}
