//! System calls' arguments, strings and paths, and what an event says about its task.

use std::fs;

use serde_json::{Value, json};
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Stream, tripline, workload_path};

const OPEN: &str = "syscalls:sys_enter_openat";

fn trace(options: &str) -> Stream {
    tripline(&format!("trace --format json {options}")).run().trace()
}

#[test]
fn a_string_is_whole_or_says_why_not() {
    let trace = trace(&format!("-e {OPEN} --filter 'mode > 0 && mode < 7' -- workload strings"));
    let [plain, cold, bad, longest, cut, binary] = trace.events(OPEN)[..] else {
        panic!("{:?}", trace.lines)
    };
    let name = |event: &Value| event["fields"]["filename"].clone();
    assert_eq!(
        plain["fields"],
        json!({"dfd": -100, "filename": "/missing/plain", "flags": 0, "mode": 1})
    );
    assert_eq!(name(cold), "/missing/cold");
    assert_eq!(name(bad), Value::Null);
    assert_eq!(
        (name(longest).as_str().unwrap().len(), &longest["truncated"]),
        (4095, &Value::Null)
    );
    assert_eq!(
        (name(cut).as_str().unwrap().len(), &cut["truncated"]),
        (4096, &json!(["filename"]))
    );
    assert!(name(binary).as_str().unwrap().starts_with("/missing/"));
}

#[test]
fn a_filter_that_cannot_decide_emits_and_marks() {
    let filter = "--filter 'mode > 0 && filename == /missing/plain'";
    let trace = trace(&format!("-e {OPEN} {filter} -- workload strings"));
    assert_eq!(trace.integers(OPEN, "mode"), [1, 3], "the cold string is judged once it is read");
    let marks: Vec<_> = trace.events(OPEN).iter().map(|event| event["undecided"] == true).collect();
    assert_eq!(marks, [false, true]);
}

#[test]
fn an_exec_keeps_a_path_that_was_unreadable_on_entry() {
    let event = "syscalls:sys_enter_execve";
    let trace = trace(&format!("-e {event} -- workload cold-exec"));
    assert_eq!(trace.events(event)[0]["fields"]["filename"], "/bin/true");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_call_is_not_given_a_64_bit_name() {
    let trace = trace(&format!(
        "-e {EVENT} -e raw_syscalls:sys_enter --filter 'id == 8' -- workload compat"
    ));
    assert_eq!(trace.events("raw_syscalls:sys_enter").len(), 2);
    assert_eq!(trace.integers(EVENT, "offset"), [7]);
}

#[test]
fn every_entry_has_its_exit() {
    let trace = trace("-e syscalls:* -e raw_syscalls:sys_enter -- workload open-missing 3");
    let events = trace.of_type("event");
    let entries =
        events.iter().filter(|it| it["event"].as_str().unwrap().starts_with("syscalls:sys_enter"));
    assert_eq!(entries.count(), trace.events("raw_syscalls:sys_enter").len());
    let results = trace.integers("syscalls:sys_exit_openat", "ret");
    assert_eq!(results.len(), trace.events(OPEN).len());
    assert!(results.ends_with(&[-2, -2, -2]));
}

#[test]
fn a_hostile_name_breaks_neither_format() {
    let names = trace(&format!("-e {EVENT} -- workload rename"));
    let [before, after] = names.events(EVENT)[..] else { panic!("{:?}", names.lines) };
    assert_eq!(before["comm"], "workload");
    assert!(after["comm"].as_str().unwrap().starts_with("\x1b[2J\n\""));
    let text = tripline(&format!("trace -e {EVENT} -- workload rename")).run().success();
    let text = std::str::from_utf8(&text.stdout_bytes).unwrap();
    assert!(!text.contains('\x1b'));
    assert_eq!(text.lines().filter(|line| !line.starts_with('#')).count(), 2);
}

#[test]
fn paths_match_through_the_working_directory_and_descriptors() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().canonicalize().unwrap().display().to_string();
    fs::create_dir_all(format!("{root}/srv/data/deep")).unwrap();
    for file in ["srv/data/x", "srv/data/deep/y", "srv/other", "z"] {
        fs::write(format!("{root}/{file}"), "").unwrap();
    }
    let script =
        format!("cd {root}/srv/data; rm x; mv ../../z ./../data/z; cd /; rm -r {root}/srv");
    let events = "syscalls:sys_*_unlink*,syscalls:sys_enter_rename*";
    let trace = trace(&format!("-e {events} --path '{root}/srv/data/*' -- sh -c '{script}'"));
    let text = serde_json::to_string(&trace.of_type("event")).unwrap();
    for (path, expected) in [("data/x", 1), ("data/z", 2), ("data/deep/y", 1), ("other", 0)] {
        let has_path =
            |it: &&&Value| it["paths"].to_string().contains(&format!("\"{root}/srv/{path}\""));
        assert_eq!(
            trace.of_type("event").iter().filter(has_path).count(),
            expected,
            "{path} in {text}"
        );
    }
    assert_eq!(text.matches("sys_enter_unlink").count(), text.matches("sys_exit_unlink").count());
}

#[test]
fn a_brief_process_has_its_executable_arguments_and_parents() {
    let program = workload_path().canonicalize().unwrap();
    let script = format!("{} lseek --count 1; true", program.display());
    let trace = trace(&format!("-e {EVENT} --with uid,exe,args,parents -- sh -c '{script}'"));
    let event = *trace.events(EVENT).last().unwrap();
    assert_eq!((&event["uid"], &event["exe"]), (&json!(0), &json!(program)));
    assert_eq!(event["args"], json!([program, "lseek", "--count", "1"]));
    assert_eq!([&event["parents"][0]["comm"], &event["parents"][1]["comm"]], ["sh", "tripline"]);
    assert_eq!(event["parents"][2]["pid"], std::process::id());
}

#[test]
fn a_detail_of_the_task_leaves_no_call_undecided_on_host() {
    let line = "trace --format json -e syscalls:sys_enter_openat --with exe -- workload lseek";
    let trace = tripline(line).run().trace();
    let calls = trace.of_type("event");
    assert!(!calls.is_empty() && calls.iter().all(|call| call["undecided"].is_null()), "{calls:?}");
}
