//! Events that fire inside other programs: complete where we can choose, and never silently missing.

use std::collections::HashSet;
use std::fs;

use serde_json::Value;
use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, tripline, workload};

const CALLS: u64 = 40_000;
const NESTED: [&str; 14] = [
    "irq_vectors:local_timer_entry",
    "irq:softirq_raise",
    "irq:softirq_entry",
    "irq:irq_handler_entry",
    "timer:hrtimer_expire_entry",
    "timer:hrtimer_start",
    "timer:hrtimer_cancel",
    "timer:timer_start",
    "timer:timer_expire_entry",
    "sched:sched_waking",
    "sched:sched_wakeup",
    "sched:sched_stat_runtime",
    "sched:sched_migrate_task",
    "sched:sched_switch",
];

#[test]
fn guest_interrupts_timers_and_wakeups_equal_ftraces_beside_a_flood() {
    guest::on(&[Kernel::V5_10, Kernel::V6_12, Kernel::V7_3], || {
        let instance = "/sys/kernel/tracing/instances/oracle";
        let set = |file: &str, value: &str| fs::write(format!("{instance}/{file}"), value).unwrap();
        let mut target = workload(&format!("lseek --count {CALLS} --wait")).start().ready();
        let _waker = workload("lseek --count 1000000 --rate 500").start();
        let pid = target.pid();
        fs::create_dir(instance).unwrap();
        for event in NESTED {
            set(
                &format!("events/{}/filter", event.replace(':', "/")),
                &format!("common_pid == {pid}"),
            );
        }
        let ends = format!("common_pid == {pid} && (offset == 0 || offset == {})", CALLS - 1);
        set("events/syscalls/sys_enter_lseek/filter", &ends);
        set("set_event", &format!("{EVENT} {}", NESTED.join(" ")));

        let command = format!(
            "trace --format json -e {EVENT} --filter '{ends}' -e {} -p {pid}",
            NESTED.join(",")
        );
        let agent = tripline(&command).start().armed();
        target.send_line();
        let trace = agent.finish().trace();
        assert_eq!(trace.counts(EVENT)["hits"], CALLS);

        let text = fs::read_to_string(format!("{instance}/trace")).unwrap();
        let lines: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        let mut ours = trace.of_type("event");
        ours.retain(|event| event["tid"] == pid);
        assert!(ours.len() <= lines.len(), "ftrace ran for longer, so we have repeats");
        // An interrupt can come between the two tracers' views of a hit, so the order may differ.
        let is_call = |line: &&str| line.contains("sys_lseek");
        let during_flood = lines.split(is_call).nth(1).unwrap();
        assert!(during_flood.len() > 40, "too few interrupts to compare");
        // What an interrupt does to a stranger is not the doing of the task that it interrupted.
        let acts = |text: &str| ["sched_wak", "sched_migrate"].iter().any(|it| text.contains(it));
        let is_blamed = |it: &&Value| it["context"] == "hardirq" && acts(&it["event"].to_string());
        assert!(!ours.iter().any(is_blamed), "{ours:?}");
        let is_in_task = |line: &str| line.split_once("] ").unwrap().1.as_bytes()[2] == b'.';
        for line in during_flood.iter().filter(|line| is_in_task(line) || !acts(line)) {
            let index = ours.iter().position(|event| agrees(event, line));
            ours.remove(index.unwrap_or_else(|| panic!("missing: {line}")));
        }
    });
}

/// Whether a line of ftrace's has the event's name, and its values wherever it prints them plainly.
fn agrees(event: &Value, line: &str) -> bool {
    let name = event["event"].as_str().unwrap().split_once(':').unwrap().1;
    let numbers: HashSet<i64> = line.split(['=', ' ']).flat_map(str::parse).collect();
    let shows = |(field, value): (&String, &Value)| match (field.as_str(), value) {
        ("mode" | "flags" | "prev_state" | "success", _) => true,
        ("now", _) if name.starts_with("timer") => true,
        (_, Value::Bool(value)) => numbers.contains(&(*value).into()),
        (_, Value::Number(number)) => numbers.contains(&number.as_i64().unwrap()),
        (_, value) => value.as_str().is_some_and(|it| it.starts_with("0x") || line.contains(it)),
    };
    line.contains(&format!(" {name}: ")) && event["fields"].as_object().unwrap().iter().all(shows)
}

/// Both events here go through perf, and the second fires in the timer's interrupt.
#[test]
fn guest_a_skip_is_in_the_stream_and_the_summary() {
    guest::on(&[Kernel::V5_10, Kernel::V6_12], || {
        let (flood, nested) = ("raw_syscalls:sys_enter", "rcu:rcu_utilization");
        let events = format!("-e {flood} --filter 'id < 0' -e {nested}");
        let command =
            format!("trace --format json {events} -- workload lseek --count 10000 --threads 6");
        let trace = tripline(&command).run().trace();
        let marked: u64 = trace.gaps(nested).iter().map(|gap| gap["count"].as_u64().unwrap()).sum();
        assert!(marked > 0 && trace.gaps(nested).iter().all(|gap| gap["cause"] == "skipped"));
        assert_eq!(trace.counts(nested)["skipped"], marked);
    });
}
