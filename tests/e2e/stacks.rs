//! Stacks: names and lines, for processes that move on and files that mislead.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Running, Signal, Stream, fixture, tripline, wait_until};

const CHAIN: [&str; 5] = ["leaf", "folded", "middle", "outer", "main"];

fn trace(options: &str, program: &Path) -> Command {
    let mut command = tripline(&format!("trace --format json {options} --"));
    command.arg(program);
    command
}

fn frames(event: &Value) -> &[Value] {
    event["stack"].as_array().unwrap_or_else(|| panic!("no stack in {event}"))
}

pub fn symbols(event: &Value) -> Vec<&str> {
    frames(event).iter().map(|it| it["symbol"].as_str().unwrap_or("?")).collect()
}

#[track_caller]
pub fn assert_calls(event: &Value, chain: &[&str]) {
    assert!(symbols(event).windows(chain.len()).any(|it| it == chain), "{:?}", symbols(event));
}

fn seeks(stream: &Stream) -> Vec<&Value> {
    stream.events(EVENT).into_iter().filter(|it| it["fields"]["fd"] == 1000).collect()
}

#[test]
fn frames_have_names_lines_and_inlined_calls() {
    let stream = trace("-e mem:counter:w -g", &fixture("calls")).run().trace();
    let hit = stream.events("mem:counter:w")[0];
    assert_eq!(symbols(hit)[..5], CHAIN);
    let source = include_str!("../fixtures/calls.c");
    for (frame, name) in frames(hit).iter().zip(&CHAIN[..3]) {
        let line = source.lines().position(|it| it.contains(&format!("{name}'s line"))).unwrap();
        assert_eq!(frame["line"], line + 1, "{frame}");
        assert!(frame["file"].as_str().unwrap().ends_with("calls.c"));
        assert_eq!(frame["inlined"] == true, *name == "folded");
    }
}

#[test]
fn a_tracepoint_has_kernel_frames_and_then_user_frames() {
    let stream = trace(
        &format!("-e {EVENT} -e sched:sched_process_exit/call-graph=no,name=exit/ -g"),
        &fixture("calls"),
    )
    .run()
    .trace();
    let seek = seeks(&stream)[0];
    assert_eq!(frames(seek)[0]["module"], "[kernel]");
    assert!(!symbols(seek)[0].contains("bpf"), "{:?}", symbols(seek));
    // The C library's `lseek` has no frame pointer, which alone would skip `leaf`.
    assert_calls(seek, &CHAIN);
    assert!(stream.events("exit")[0]["stack"].is_null());
}

#[test]
fn a_stack_of_any_depth_is_exact_or_marked_as_cut() {
    let stream = trace(&format!("-e {EVENT} -g"), &fixture("calls")).arg("deep").run().trace();
    let seeks = seeks(&stream);
    let in_kernel =
        |seek| Vec::from_iter(frames(seek).iter().filter(|it| it["module"] == "[kernel]"));
    assert!(in_kernel(seeks[0]).iter().all(|it| it["symbol"].is_string()), "{}", seeks[0]);
    assert_eq!(seeks.len(), 130);
    for (depth, seek) in (1..).zip(&seeks) {
        assert_eq!(in_kernel(seek), in_kernel(seeks[0]));
        match depth {
            ..=115 => {
                assert_calls(seek, &[&CHAIN[..4], &vec!["descend"; depth], &["main"]].concat())
            }
            127.. => assert_eq!(seek["stack_truncated"], true, "{depth}"),
            _ => continue,
        }
        assert_eq!(seek["stack_truncated"].is_null(), depth <= 115, "{depth}");
    }
}

#[test]
fn a_child_on_host_leaves_the_kernel_by_its_own_way() {
    let exit = "syscalls:sys_exit_clone";
    let mut command = trace(&format!("-e {exit} -g"), "sh".as_ref());
    let stream = command.args(["-c", "for i in 1 2 3 4; do (:); done"]).run().trace();
    assert_eq!(stream.events(exit).len(), 8);
    for event in stream.events(exit) {
        assert_eq!(
            symbols(event).contains(&"ret_from_fork"),
            event["fields"]["ret"] == 0,
            "{event}"
        );
    }
}

#[test]
fn a_copied_stack_is_unwound_without_frame_pointers() {
    let options = format!("-e {EVENT} --call-graph dwarf");
    let stream = trace(&options, &fixture("calls_lean")).run().trace();
    assert_calls(seeks(&stream)[0], &CHAIN);
    assert_eq!(symbols(seeks(&stream)[0]).last(), Some(&"_start"));

    let stream = trace(&options, &fixture("calls_lean")).arg("signal").run().trace();
    assert_calls(seeks(&stream)[0], &["outer", "on_signal"]);
    assert_calls(seeks(&stream)[0], &["raise", "main"]);
}

#[test]
fn a_stripped_frame_is_a_module_and_an_offset() {
    let program = fixture("calls_stripped");
    let stream = trace(&format!("-e {EVENT} -g"), &program).run().trace();
    let own =
        frames(seeks(&stream)[0]).iter().filter(|it| it["module"] == *program.to_string_lossy());
    let size = fs::metadata(&program).unwrap().len();
    let unnamed = |it: &Value| it["symbol"].is_null() && it["offset"].as_u64().unwrap() < size;
    assert!(own.clone().count() >= 3 && own.clone().all(unnamed), "{}", seeks(&stream)[0]);
}

#[test]
fn libraries_that_share_an_address_keep_their_own_names() {
    let plugins = ["plugin_first.so", "plugin_second.so"].map(fixture);
    let mut command = trace(&format!("-e {EVENT} --call-graph dwarf"), &fixture("calls"));
    let stream = command.arg("plugins").args(plugins).run().trace();
    assert_calls(seeks(&stream)[0], &["leaf", "in_first", "plugin"]);
    assert_calls(seeks(&stream)[1], &["leaf", "in_second", "plugin"]);
}

pub fn stop(agent: &Running) {
    agent.signal(Signal::STOP);
    wait_until("each of the agent's threads has stopped", || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().flatten();
        threads.all(|it| fs::read_to_string(it.path().join("stat")).unwrap().contains(") T "))
    });
}

/// Traces a waiting program with the agent stopped until the program has exited and `then` has run.
fn read_late(mut program: Command, then: impl FnOnce()) -> Stream {
    let mut target = program.start().ready();
    let options = format!("trace --format json -g -e {EVENT} -p {}", target.pid());
    let agent = tripline(&options).start().armed();
    stop(&agent);
    target.send_line();
    target.finish().success();
    then();
    agent.signal(Signal::CONT);
    agent.finish().trace()
}

#[test]
fn names_outlive_a_process_and_its_mount_namespace() {
    let directory = tempfile::tempdir().unwrap();
    let (hidden, calls) = (directory.path().display(), fixture("calls"));
    fs::copy(fixture("watched"), directory.path().join("app")).unwrap();
    let script =
        format!("mount -t tmpfs none {hidden}; cp {calls:?} {hidden}/app; exec {hidden}/app wait");
    let mut unshare = Command::new("unshare");
    unshare.args(["-m", "sh", "-ec", &script]);
    assert_calls(seeks(&read_late(unshare, || {}))[0], &CHAIN[1..]);
}

#[test]
fn a_file_that_was_swapped_lends_no_names() {
    let swaps: [fn(&Path); 3] = [
        |path| rustix::fs::mkfifoat(rustix::fs::CWD, path, rustix::fs::Mode::RWXU).unwrap(),
        |path| std::os::unix::fs::symlink(fixture("watched"), path).unwrap(),
        |path| _ = fs::copy(fixture("watched"), path).unwrap(),
    ];
    for swap in swaps {
        let directory = tempfile::tempdir().unwrap();
        let app = directory.path().join("app");
        Command::new("cp").arg(fixture("calls")).arg(&app).run().success();
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("echo 'workload: ready' >&2; read line; exec {app:?}"));
        let stream = read_late(shell, || {
            fs::remove_file(&app).unwrap();
            swap(&app);
        });
        let own =
            frames(seeks(&stream)[0]).iter().filter(|it| it["module"] == *app.to_string_lossy());
        assert!(own.clone().count() >= 3 && own.clone().all(|it| it["symbol"].is_null()));
    }
}

#[test]
fn endless_unwinding_rules_and_bottomless_debug_information_are_survived() {
    let stream = trace(&format!("-e {EVENT} --call-graph dwarf"), &fixture("traps")).run().trace();
    assert_eq!(symbols(seeks(&stream)[0]).last(), Some(&"trapped"));
}

#[test]
fn damage_to_the_end_of_a_binary_costs_only_names() {
    let original = fs::read(fixture("calls")).unwrap();
    let directory = tempfile::tempdir().unwrap();
    // The debug information, symbols and section headers are there, and none of them is loaded.
    let tail = original.len() - 6000;
    let mut seed = 1u64;
    let mut random = || {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize
    };
    for copy in 0..60 {
        let mut bytes = original.clone();
        (0..=copy).for_each(|_| bytes[tail + random() % 6000] = random() as u8);
        fs::write(directory.path().join(copy.to_string()), bytes).unwrap();
    }
    let script = "for it in *; do cp $it run$it; chmod +x run$it; ./run$it; done";
    let mut command = trace(&format!("-e {EVENT} --call-graph dwarf"), "sh".as_ref());
    let stream = command.args(["-c", script]).current_dir(&directory).run().trace();
    assert_eq!(seeks(&stream).len(), 60);
}
