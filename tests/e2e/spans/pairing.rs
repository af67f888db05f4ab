//! One set of cases through the stream's pairer, live and on replay, and through the kernel's.

use serde_json::Value;
use tripline_tests::service::{Service, Target};
use tripline_tests::{Run, Stream, tripline};

use super::{parse, program};

struct Case {
    mode: &'static str,
    /// `PROGRAM` stands for the fixture.
    span: &'static str,
    filters: &'static [&'static str],
    cpu: Option<u32>,
    /// A key of the start, and its value in each span in order.
    by: &'static str,
    expected: &'static [&'static str],
}

const ECHO: &str = "uprobe:PROGRAM:echo";
const PLAIN: Case =
    Case { mode: "", span: ECHO, filters: &[], cpu: None, by: "arg0", expected: &[] };
const SEEK: Case = Case { mode: "seek", span: "syscalls:lseek", by: "offset", ..PLAIN };
const HOP: Case = Case { mode: "hop", span: "syscalls:sched_setaffinity", by: "cpu", ..PLAIN };

fn label(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Case {
    fn assert_found(&self, how: &str, stream: &Stream) {
        let spans = stream.of_type("span");
        let key = |span: &&Value| label(span["start"].get(self.by).unwrap_or(&span[self.by]));
        assert_eq!(
            Vec::from_iter(spans.iter().map(key)),
            self.expected,
            "{how}: {}",
            stream.summary()
        );
        for span in spans.iter().filter(|_| ["arg0", "offset"].contains(&self.by)) {
            assert_eq!(
                span["end"].as_object().unwrap().values().next(),
                Some(&span["start"][self.by])
            );
        }
        let open = stream.of_type("unfinished");
        assert!(open.iter().all(|it| it["start"]["arg0"] == -1), "{how}: {open:?}");
    }

    fn check(&self) {
        let (program, directory) = (program("pairs"), tempfile::tempdir().unwrap());
        let (command, name) =
            (format!("{program} {}", self.mode), self.span.replace("PROGRAM", &program));
        let span = format!("--span '{name}'");
        let mut narrow =
            String::from_iter(self.filters.iter().map(|it| format!("--filter '{it}' ")));
        narrow.extend(self.cpu.map(|cpu| format!("-C {cpu}")));
        let run = |line: String| tripline(&line).run().success();
        let live = run(format!("trace --format json {span} {narrow} -- {command}"));
        self.assert_found("live", &parse(&live));
        for (how, early, late) in [("narrowed", &*narrow, ""), ("whole", "", &narrow)] {
            let file = directory.path().join(how).display().to_string();
            run(format!("record -o {file} {span} {early} -- {command}"));
            self.assert_found(
                how,
                &parse(&run(format!("report {file} --format json {span} {late}"))),
            );
        }

        let mut target = Target::start(&command);
        let (pid, by, filters) = (target.pid(), self.by, self.filters);
        let cpu = self.cpu.map(|cpu| format!("cpu = {cpu}")).unwrap_or_default();
        let filter =
            if filters.is_empty() { String::new() } else { format!("filter = {filters:?}") };
        let service = Service::start(&format!(
            "[capture.a]\npid = {pid}\nspan = '{name}'\nby = '{by}'\n{filter}\n{cpu}"
        ));
        assert!(service.process.stderr().contains("metrics in the kernel"));
        target.go();
        let count =
            |labels: &str| service.metric(&format!("tripline_span_duration_seconds_count{labels}"));
        assert_eq!(count(""), self.expected.len() as f64);
        for value in self.expected {
            let times = self.expected.iter().filter(|other| *other == value).count();
            assert_eq!(count(&format!(" {by}={value}")), times as f64);
        }
    }
}

#[test]
fn filters_on_both_ends_select_whole_calls() {
    Case { filters: &["offset & 1", "ret != 3 && ret < 8"], expected: &["1", "5", "7"], ..SEEK }
        .check();
}

#[test]
fn a_written_span_is_selected_in_the_same_way() {
    let span = "syscalls:sys_enter_lseek..syscalls:sys_exit_lseek";
    Case { span, filters: &["offset & 1", "ret == 4 || ret == 7"], expected: &["7"], ..SEEK }
        .check();
}

#[test]
fn a_filter_on_the_result_keeps_that_calls_arguments() {
    Case { mode: "many", filters: &["retval == 77"], expected: &["77"], ..PLAIN }.check();
}

#[test]
fn a_call_that_was_left_by_longjmp_takes_no_later_return() {
    Case { mode: "jump", filters: &["arg0 < 0 || arg0 > 135"], expected: &["137", "139"], ..PLAIN }
        .check();
}

#[test]
fn fibers_return_in_their_own_order() {
    Case { mode: "fibers", expected: &["1000", "1001"], ..PLAIN }.check();
}

#[test]
fn an_exec_from_a_second_thread_returns() {
    let (span, filters) = ("syscalls:execve", &["comm == second"]);
    Case { mode: "exec", span, filters, by: "comm", expected: &["second"], ..PLAIN }.check();
}

#[test]
fn a_cpu_selects_the_calls_that_start_on_it() {
    Case { filters: &["comm == hopper && cpu == 1"], expected: &["1"; 4], ..HOP }.check();
    Case { filters: &["comm == hopper"], cpu: Some(0), expected: &["0"; 5], ..HOP }.check();
}

#[test]
fn a_narrowed_recording_pairs_rightly_or_says_that_it_cannot() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("a.tl").display().to_string();
    let events = "-e syscalls:sys_enter_lseek --filter 'offset & 1' \
                  -e syscalls:sys_exit_lseek --filter 'ret == 4 || ret == 7'";
    tripline(&format!("record -o {file} {events} -- {} seek", program("pairs"))).run().success();
    let report = |options: &str| tripline(&format!("report {file} --format json {options}")).run();
    Case { expected: &["7"], ..SEEK }
        .assert_found("unasked", &parse(&report("--span syscalls:lseek").success()));
    assert_eq!(report("").trace().integers("syscalls:sys_exit_lseek", "ret"), [4, 7]);
    report("--span 'syscalls:sys_enter_lseek(offset)..syscalls:sys_exit_lseek(ret)'")
        .exits_with(2)
        .says("left out hits");
    report("--span block:request").exits_with(2).says("give that option to `tripline record`");
}
