//! Which hits a watch reports, through threads, forks, execs and the heap.

use serde_json::Value;
use tripline_tests::guest::{self, Kernel};
use tripline_tests::{Run, Running, Stream, fixture, tripline};

use crate::watch_names::assert_change;

const WRITES: &str = "mem:counter:w";

fn launch(options: &str, mode: &str) -> std::process::Command {
    let mut command = tripline(&format!("trace --format json {options} --"));
    command.arg(fixture("watched")).arg(mode);
    command
}

fn attach(options: &str, mode: &str) -> (Running, Running) {
    let target = std::process::Command::new(fixture("watched")).arg(mode).start().ready();
    let agent = tripline(&format!("trace --format json {options} -p {}", target.pid())).start();
    (target, agent.armed())
}

fn assert_values(stream: &Stream, name: &str, expected: &[(i64, i64)]) {
    let hits = stream.events(name);
    assert_eq!(hits.len(), expected.len(), "{:#?}", stream.lines);
    hits.iter().zip(expected).for_each(|(hit, &(old, new))| assert_change(hit, old, new));
}

#[test]
fn three_threads_of_any_age_give_exactly_300_hits() {
    for event in [WRITES, "mem:counter:rw"] {
        let (mut target, agent) = attach(&format!("-e {event}"), "threads");
        target.send_line();
        let tids = target.finish().exits_with(7).stdout;
        let stream = agent.finish().trace();
        let changes: Vec<_> =
            (1..=300).map(|new| (if new == 1 { 1000 } else { new - 1 }, new)).collect();
        assert_values(&stream, event, &changes);
        for tid in tids.lines().map(|it| it.parse::<Value>().unwrap()) {
            assert_eq!(stream.events(event).iter().filter(|it| it["tid"] == tid).count(), 100);
        }
        assert_eq!((stream.lost(event), stream.gaps(event).len()), (0, 0));
    }
}

/// The second agent's program reads the variable, and the kernel runs no program inside another.
#[test]
#[cfg(target_arch = "x86_64")]
fn hits_that_the_kernel_withholds_are_counted_as_lost_on_host() {
    let (mut target, agent) = attach("-e mem:counter:rw", "threads");
    let other =
        tripline(&format!("trace --format json -e {WRITES} -p {}", target.pid())).start().armed();
    target.send_line();
    target.finish().exits_with(7);
    assert_eq!(other.finish().trace().counts(WRITES)["hits"], 300);
    let stream = agent.finish().trace();
    let counts = stream.counts("mem:counter:rw");
    assert!(
        counts["emitted"] == 300 && counts["lost"]["withheld"].as_u64() >= Some(300),
        "{counts}"
    );
}

#[test]
fn a_thread_out_of_scope_still_sets_the_next_old_value() {
    let mut target = std::process::Command::new(fixture("watched")).arg("threads").start().ready();
    let agent =
        tripline(&format!("trace --format json -e {WRITES} -t {}", target.pid())).start().armed();
    target.send_line();
    target.finish().exits_with(7);
    let stream = agent.finish().trace();
    let mut changes =
        stream.integers(WRITES, "old").into_iter().zip(stream.integers(WRITES, "new"));
    assert!(changes.len() == 100 && changes.all(|(old, new)| old + 1 == new || new == 1));
}

#[test]
fn the_documented_hunt_finds_the_overflow() {
    let watch = "-e mem:server.current->credit:w/name=credit/ --filter 'new > 1000' -g";
    let mut target = std::process::Command::new(fixture("shop")).start().ready();
    let agent =
        tripline(&format!("trace --format json {watch} -p {}", target.pid())).start().armed();
    target.send_line();
    target.finish().success();
    let stream = agent.finish().trace();
    crate::stacks::assert_calls(stream.events("credit")[0], &["rename_user", "handle", "main"]);
}

#[test]
fn each_process_has_its_own_old_value_after_a_fork() {
    let stream = launch("-e mem:counter:w", "fork").run().trace();
    assert_values(&stream, WRITES, &[(1000, 1), (1, 2), (1, 10), (2, 3)]);
    let hits = stream.events(WRITES);
    assert_ne!(hits[1]["pid"], hits[2]["pid"]);
    let alone = launch("-e mem:counter:w --no-inherit", "fork").run().trace();
    assert_values(&alone, WRITES, &[(1000, 1), (1, 2), (2, 3)]);
}

#[test]
fn a_filtered_hit_still_sets_the_next_old_value() {
    let stream = launch("-e mem:counter:w --filter 'old == 49 || old == 98'", "100").run().trace();
    assert_values(&stream, WRITES, &[(49, 50), (98, 99)]);
    assert_eq!(stream.counts(WRITES)["filtered"], 98);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn a_write_by_the_kernel_is_said_to_be_unseen() {
    let run = launch("-e mem:counter:w", "kernel").run().says("does not report the kernel's own");
    assert_eq!(run.trace().counts(WRITES)["hits"], 0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_write_by_the_kernel_is_shown_as_such() {
    let stream = launch("-e mem:counter:w -g", "kernel").run().trace();
    let hit = stream.events(WRITES)[0];
    assert_change(hit, 1000, 1000 & !0xff | 77);
    assert_eq!(hit["kernel_mode"], true, "{hit}");
    assert!(hit["stack"].to_string().contains("pipe_read"), "{hit}");
    assert_eq!(
        launch("-e mem:counter:wu", "kernel").run().trace().counts("mem:counter:wu")["hits"],
        0
    );
}

/// Debian's kernels all have the fix, so this brings the fault back: the kernel neither lifts a
/// breakpoint nor steps over it, and the thread traps again and again.
#[test]
fn a_kernel_that_cannot_step_is_refused_in_a_guest() {
    guest::on(&[Kernel::Arm64], || {
        const RETURN: u32 = 0xd65f_03c0;
        for function in ["toggle_bp_registers", "user_enable_single_step"] {
            guest::patch_kernel(function, &RETURN.to_le_bytes());
        }
        let mut target =
            std::process::Command::new(fixture("watched")).arg("threads").start().ready();
        let attaching = tripline(&format!("trace -e {WRITES} -p {}", target.pid())).run();
        attaching.exits_with(1).says("6.6");
        target.send_line();
        target.finish().exits_with(7);
        launch(&format!("-e {WRITES}"), "1").run().exits_with(125).says("6.6");
    });
}

/// On arm64 without single-instruction atomics, a trap makes the update start again.
#[test]
fn a_watched_atomic_update_completes() {
    for access in ["w", "rw"] {
        let name = format!("mem:hits:{access}");
        let mut agent = tripline(&format!("trace --format json -e {name} --"));
        let stream = agent.arg(fixture("variables_cpp")).run().trace();
        assert_eq!(stream.events(&name)[0]["fields"]["old"], 5);
        assert_eq!(stream.gaps(&name).is_empty(), guest::current() != Some(Kernel::Arm64));
    }
}

#[test]
fn an_exec_ends_a_watch_by_name_and_says_so() {
    let stream = launch("-e mem:counter:w", "exec").run().says("has ended").trace();
    assert_values(&stream, WRITES, &[(1000, 1)]);
    let [gap] = stream.gaps(WRITES)[..] else { panic!("{:#?}", stream.lines) };
    assert!(gap["cause"] == "disarmed" && gap["count"].is_null(), "{gap}");
}

#[test]
fn the_loader_is_traced_while_a_watch_waits_for_its_address() {
    let stream = launch("-e mem:counter:w -e syscalls:sys_enter_openat", "2").run().trace();
    let opens = stream.events("syscalls:sys_enter_openat");
    assert!(opens.iter().any(|it| it.to_string().contains("libc.so")), "{opens:?}");
    assert_values(&stream, WRITES, &[(1000, 1), (1, 2)]);
}

#[test]
fn a_function_is_watched_for_execution() {
    let stream = launch("-e mem:main:x", "1").run().trace();
    let frame = &stream.events("mem:main:x")[0]["stack"][0];
    assert!(frame["symbol"] == "main" && frame["offset"] == 0, "{frame}");
}

#[test]
fn a_heap_object_is_watched_between_two_probes() {
    let program = fixture("watched").display().to_string();
    let events = format!(
        "-e uretprobe:{program}:conn_new/name=made/ -e uprobe:{program}:conn_free/name=freed/ \
         -e mem:retval->len:w/name=len,arm=made,disarm=freed/"
    );
    let mut agent = launch(&events, "heap").start().ready();
    agent.wait_for_stdout(r#""cause":"disarmed""#);
    agent.send_line();
    let stream = agent.finish().trace();
    assert_values(&stream, "len", &[(5, 6), (6, 7)]);
    let (blind, made) = (stream.gaps("len")[0], stream.events("made")[0]);
    let write = stream.events("len")[0];
    let times = [&blind["from"], &made["ts"], &blind["ts"], &write["ts"]].map(Value::as_u64);
    assert!(times.is_sorted() && blind["count"].is_null(), "{:#?}", stream.lines);
}
