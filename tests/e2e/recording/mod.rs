//! `record` and `report`, with their exports and imports.

mod exports_on_host;
mod flight;
mod import_on_host;
mod replay;
mod versions;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use tripline_tests::{Finished, Run, Stream, perf, tripline};

/// A directory in which commands run, so that they can name files plainly.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn tripline(&self, arguments: &str) -> Command {
        let mut command = tripline(arguments);
        command.current_dir(&self.0);
        command
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> Finished {
        self.tripline(arguments).run()
    }

    /// Asserts success, order and balanced counts.
    #[track_caller]
    fn report(&self, arguments: &str) -> Stream {
        self.run(&format!("report --format json {arguments}")).trace()
    }

    #[track_caller]
    fn perf(&self, arguments: &str) -> Finished {
        perf(arguments).current_dir(&self.0).env("HOME", self.0.path()).run().success()
    }

    /// What `perf script` shows of a file.
    fn perf_samples(&self, file: &str, stacks: bool) -> Vec<Sample> {
        let (fields, separator) = if stacks { (",ip,sym", "\n\n") } else { ("", "\n") };
        let fields = format!("comm,pid,tid,time,event{fields}");
        let script = self.perf(&format!("script --ns --no-inline -F {fields} -i {file}")).stdout;
        let sample = |text: &str| {
            let mut lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
            let [comm, task, time, event] = lines.next().unwrap()[..] else { panic!("{text}") };

            Sample {
                comm: comm.into(),
                task: task.into(),
                ts: time.replace(['.', ':'], "").parse().unwrap(),
                event: event.trim_end_matches(':').into(),
                stack: lines.map(|words| words[1].into()).collect(),
            }
        };
        script.split_terminator(separator).map(sample).collect()
    }
}

/// What perf and Tripline must agree on.
#[derive(Debug, PartialEq)]
struct Sample {
    comm: String,
    task: String,
    ts: u64,
    event: String,
    stack: Vec<String>,
}

fn samples(stream: &Stream, stacks: bool) -> Vec<Sample> {
    let text = |value: &Value| value.as_str().unwrap_or("[unknown]").to_owned();
    let sample = |event: &Value| {
        let frames = event["stack"].as_array().into_iter().flatten().filter(|_| stacks);
        Sample {
            comm: text(&event["comm"]),
            task: format!("{}/{}", event["pid"], event["tid"]),
            ts: event["ts"].as_u64().unwrap(),
            event: text(&event["event"]),
            stack: frames
                .filter(|it| it["inlined"] != true)
                .map(|it| text(&it["symbol"]))
                .collect(),
        }
    };
    stream.of_type("event").into_iter().map(sample).collect()
}

/// Each tool has its own choice among the names of one libc function, and both see past the end of
/// a stack differently, so user frames are compared in the fixture alone.
fn assert_same(mut theirs: Vec<Sample>, mut ours: Vec<Sample>) {
    const COMPARED: [&str; 6] = ["leaf", "middle", "outer", "main", "spin", "do_syscall_64"];
    for sample in theirs.iter_mut().chain(&mut ours) {
        sample.stack.retain(|name| COMPARED.contains(&name.as_str()));
    }
    assert!(!ours.is_empty());
    assert_eq!(theirs, ours);
}
