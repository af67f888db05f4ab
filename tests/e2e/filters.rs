//! The kernel's verdicts against a plain evaluator, on seeded random filters and calls.

use std::fmt::Write;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Stream, tripline};

#[derive(Debug)]
struct Call {
    dfd: i32,
    mode: u16,
    path: String,
}

#[derive(Clone)]
struct Filter {
    text: String,
    holds: Rc<dyn Fn(&Call) -> bool>,
}

impl std::fmt::Debug for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

fn filter(text: String, holds: impl Fn(&Call) -> bool + 'static) -> Filter {
    Filter { text, holds: Rc::new(holds) }
}

fn glob(pattern: &[u8], text: &[u8]) -> bool {
    match pattern {
        [] => text.is_empty(),
        [b'*', rest @ ..] => (0..=text.len()).any(|skip| glob(rest, &text[skip..])),
        [first, rest @ ..] => {
            text.first().is_some_and(|it| it == first || *first == b'?') && glob(rest, &text[1..])
        }
    }
}

/// None of these is open, so the calls do nothing.
fn descriptor() -> impl Strategy<Value = i32> {
    prop_oneof![-3..0, 1000..1003]
}

fn filters() -> impl Strategy<Value = Filter> {
    type Compare = fn(&i32, &i32) -> bool;
    let operators: Vec<(_, Compare)> = vec![
        ("==", i32::eq),
        ("!=", i32::ne),
        ("<", i32::lt),
        ("<=", i32::le),
        (">", i32::gt),
        (">=", i32::ge),
    ];
    let leaf = prop_oneof![
        (prop::sample::select(operators), descriptor()).prop_map(
            |((name, compare), value)| filter(format!("dfd {name} {value}"), move |it| compare(
                &it.dfd, &value
            ))
        ),
        (1..8u16).prop_map(|mask| filter(format!("mode & {mask}"), move |it| it.mode & mask != 0)),
        "[ab]{1,2}"
            .prop_map(|path| filter(format!("filename == \"{path}\""), move |it| it.path == path)),
        "[ab*?]{1,4}".prop_map(|it| filter(format!("filename ~ \"{it}\""), move |call| glob(
            it.as_bytes(),
            call.path.as_bytes()
        ))),
        any::<bool>().prop_map(|holds| filter(
            format!("comm ~ {}*", if holds { "work" } else { "play" }),
            move |_| holds
        )),
    ];
    leaf.prop_recursive(3, 12, 2, |inner| {
        (inner.clone(), inner, 0..3).prop_map(|(a, b, form)| match form {
            0 => filter(format!("({} && {})", a.text, b.text), move |it| {
                (a.holds)(it) && (b.holds)(it)
            }),
            1 => filter(format!("({} || {})", a.text, b.text), move |it| {
                (a.holds)(it) || (b.holds)(it)
            }),
            _ => filter(format!("!({})", a.text), move |it| !(a.holds)(it)),
        })
    })
}

#[test]
fn the_kernel_agrees_with_a_plain_evaluator() {
    let call = (descriptor(), "[ab]{1,3}|[ab]{60,140}");
    let inputs = (prop::collection::vec(filters(), 16), prop::collection::vec(call, 200));
    let (filters, calls) = inputs.new_tree(&mut TestRunner::deterministic()).unwrap().current();
    let calls: Vec<_> =
        (0..).zip(calls).map(|(mode, (dfd, path))| Call { dfd, mode, path }).collect();

    let file = tempfile::NamedTempFile::new().unwrap();
    let lines: String =
        calls.iter().map(|it| format!("{} {} {}\n", it.dfd, it.mode, it.path)).collect();
    std::fs::write(&file, lines).unwrap();
    let mut command = String::from("trace --format json");
    for (number, filter) in filters.iter().enumerate() {
        write!(
            command,
            " -e syscalls:sys_enter_fchmodat/name=f{number}/ --filter '{}'",
            filter.text
        )
        .unwrap();
    }
    let trace =
        tripline(&format!("{command} -- workload calls {}", file.path().display())).run().trace();

    for (number, filter) in filters.iter().enumerate() {
        let name = format!("f{number}");
        let expected: Vec<i64> =
            calls.iter().filter(|it| (filter.holds)(it)).map(|it| it.mode.into()).collect();
        assert_eq!(trace.integers(&name, "mode"), expected, "{filter:?}");
        assert_eq!(trace.counts(&name)["filtered"], calls.len() - expected.len());
    }
}

#[test]
fn a_filter_before_any_event_applies_where_its_fields_are() {
    let events = "syscalls:sys_enter_lseek,sched:sched_process_exec";
    let options = format!("--filter 'offset >= 8' --filter 'filename ~ *load' -e {events}");
    let trace = tripline(&format!("trace --format json {options} -- workload lseek --count 10"))
        .run()
        .trace();
    assert_eq!(trace.integers("syscalls:sys_enter_lseek", "offset"), [8, 9]);
    assert_eq!(trace.events("sched:sched_process_exec").len(), 1);
    tripline(&format!("trace --filter 'ofset > 1' -e {events} -- true"))
        .run()
        .exits_with(125)
        .says("no event has");
}

/// Asserts how many hits of the event each filter keeps, in a trace and in a counter.
#[track_caller]
fn assert_kept(event: &str, cases: &[(&str, usize)], command: &str) {
    let mut capture = String::from("--format json");
    for (number, (filter, _)) in cases.iter().enumerate() {
        write!(capture, " -e {event}/name=f{number}/ --filter '{filter}'").unwrap();
    }
    let trace = tripline(&format!("trace {capture} -- {command}")).run().trace();
    let counted = tripline(&format!("stat {capture} -- {command}")).run().success().stdout;
    let counted = Stream::parse(&counted);
    for (number, &(filter, expected)) in cases.iter().enumerate() {
        assert_eq!(trace.events(&format!("f{number}")).len(), expected, "{filter}");
        assert_eq!(counted.of_type("count")[number]["value"], expected, "{filter}");
    }
}

#[test]
fn masks_and_patterns_mean_the_same_to_a_trace_and_a_counter() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("7z.b");
    std::os::unix::fs::symlink(tripline_tests::workload_path(), &program).unwrap();
    let cases = [
        ("fd == 1000 && whence & 3 == 0", 16),
        ("fd & 0x3eb == 0x3e9", 16),
        ("fd >= 1000 && (fd & 3) != 1", 32),
        ("fd == 1000 && comm ~ 7z*", 16),
        ("fd == 1000 && comm ~ *.{a,b}", 16),
        ("fd == 1000 && comm ~ !*.{a,b}", 0),
    ];
    assert_kept(EVENT, &cases, &format!("{} lseek --count 16 --threads 3", program.display()));
}

#[test]
fn what_could_never_match_is_refused_with_its_cause_on_host() {
    for (arguments, cause) in [
        ("-e syscalls:sys_enter_read --filter 'count < 0'", "never below 0"),
        ("-e syscalls:sys_enter_openat --filter 'flags & 0'", "never true"),
        ("-e syscalls:sys_exit_openat --filter 'ret == ENOENT'", "-ENOENT"),
        ("-e sched:sched_process_exec --filter 'filename == *.sh'", "takes ~"),
        ("-e sched:sched_switch --filter 'comm == a' --filter 'comm == b'", "|| allows either"),
        ("-e sched:sched_switch -d 5M", "m for minutes"),
    ] {
        for command in ["trace", "stat"] {
            let refused = tripline(&format!("{command} {arguments} -- true")).run();
            assert!(!refused.says(cause).status.success());
        }
    }
}

#[test]
fn a_counter_reads_the_sign_of_an_argument() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "-3 0 a\n-2 0 a\n-2 0 a\n1000 0 a\n1001 0 a\n").unwrap();
    let cases =
        [("dfd < 0", 3), ("dfd == -2", 2), ("dfd != -2", 3), ("dfd > -3", 4), ("dfd <= 1000", 4)];
    let command = format!("workload calls {}", file.path().display());
    assert_kept("syscalls:sys_enter_fchmodat", &cases, &command);
}
