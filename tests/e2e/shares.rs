//! The weights in flame graphs, folded stacks and summaries, and what those say that they lack.

use std::fs;

use tempfile::TempDir;
use tripline_tests::lseek::EVENT;
use tripline_tests::{Finished, Run, fixture, perf, tripline};

#[track_caller]
fn run(directory: &TempDir, arguments: &str) -> Finished {
    tripline(arguments).current_dir(directory).run().success()
}

/// The sum of the folded stacks that have this frame.
fn weight(folded: &str, frame: &str) -> u64 {
    let lines = folded.lines().filter(|line| line.split([';', ' ']).any(|it| it == frame));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

/// The words of the first row that ends with `label`.
fn row<'a>(text: &'a str, label: &str) -> Vec<&'a str> {
    let line = text.lines().find(|line| line.ends_with(label));
    line.unwrap_or_else(|| panic!("no row {label} in\n{text}")).split_whitespace().collect()
}

#[test]
fn a_sample_weighs_its_period_and_units_stay_apart() {
    let (directory, program) = (TempDir::new().unwrap(), fixture("faulting"));
    let events = "-g -e page-faults/period=100/ -e syscalls:sys_enter_madvise";
    let capture = format!("{events} -- {}", program.display());
    run(&directory, &format!("record -o a.tl {capture}"));
    for source in [format!("trace FORMAT {capture}"), "report FORMAT a.tl".into()] {
        let written = |format| run(&directory, &source.replace("FORMAT", format));
        let folded = written("-q --format folded").says("different units").stdout;
        let (faults, calls): (Vec<_>, Vec<_>) =
            folded.split_inclusive('\n').partition(|line| line.starts_with("page-faults"));
        let (faults, calls) = (faults.concat(), calls.concat());
        // Each CPU counts towards its own next sample.
        let slack = 100 * std::thread::available_parallelism().unwrap().get() as u64;
        assert!(weight(&faults, "burst").abs_diff(20_000) <= slack, "{folded}");
        assert_eq!(weight(&calls, "syscalls:sys_enter_madvise"), 102, "{folded}");

        let graph = written("--format flamegraph").stdout;
        assert!(
            graph.contains("all (102 events, 100.00%)") && graph.matches(">all (").count() == 2
        );

        let summary = written("--format summary").stdout;
        let (calls, faults) = summary.split_once("\npage-faults").unwrap();
        let calls = row(calls, "sys_enter_madvise");
        assert_eq!([calls[0], calls[2]], ["102", "100.0%"]);
        let [count, samples] = [0, 3].map(|at| row(faults, "faulting")[at].parse::<u64>().unwrap());
        assert!(count == 100 * samples && count + slack >= 20_200, "{summary}");
    }
}

#[test]
fn periods_that_vary_add_up_as_in_perf_script_on_host() {
    let (directory, program) = (TempDir::new().unwrap(), fixture("faulting"));
    let perf = |line: &str| {
        perf(line).current_dir(&directory).env("HOME", directory.path()).run().success().stdout
    };
    for event in ["page-faults", "kmem:mm_page_alloc"] {
        let options = "-q -B -N --no-bpf-event -g -F 1000 -o in.data";
        perf(&format!("record {options} -e {event} -- {}", program.display()));
        let script = perf("script --no-inline -F period,ip,sym -i in.data");
        let periods = |part: &'static str| {
            let samples = script.split_terminator("\n\n").filter(move |it| {
                part.is_empty() || it.split_whitespace().any(|word| word == part)
            });
            samples.map(|it| it.split_whitespace().next().unwrap().parse::<u64>().unwrap())
        };
        assert!(periods("").any(|period| period > 1), "{script}");
        let folded = run(&directory, "report in.data --format folded").stdout;
        for function in ["slow", "burst"] {
            assert_eq!(weight(&folded, function), periods(function).sum::<u64>(), "{event}");
        }
        let summary = run(&directory, "report in.data --by event").stdout;
        assert_eq!(row(&summary, event)[0], periods("").sum::<u64>().to_string());
    }
}

#[test]
fn whatever_is_built_across_gaps_says_so_even_when_quiet_on_host() {
    let directory = TempDir::new().unwrap();
    let capture = format!("--rate-limit 10 -e {EVENT} -- workload lseek --count 2000");
    run(&directory, &format!("record -o a.tl {capture}"));
    let lost = run(&directory, "report a.tl --format json").trace().lost(EVENT);
    let note = format!("Incomplete: the stream has gaps, with {lost} hits lost (rate_limit).");

    let summary = run(&directory, "report -q a.tl --hist offset").stdout;
    let tables = summary.split("\n\n").filter(|it| it.contains("SHARE") || it.contains("P99"));
    assert_eq!(tables.filter(|it| it.ends_with(&note)).count(), 3, "{summary}");
    for format in ["folded", "perfetto", "perf-data", "flamegraph"] {
        run(&directory, &format!("report -q a.tl --format {format} -o out")).says(&note);
    }
    assert!(fs::read_to_string(directory.path().join("out")).unwrap().contains(&note));
    run(&directory, &format!("trace -q --format folded {capture}")).says("Incomplete");

    let whole = format!("trace --format folded -e {EVENT} -- workload lseek --count 20");
    assert!(!run(&directory, &whole).stderr.contains("warning"));
}

#[test]
fn a_heavy_stack_that_follows_a_million_frames_keeps_its_share_on_host() {
    let (directory, program) = (TempDir::new().unwrap(), fixture("branching"));
    let line = format!("record -o a.tl -m 32M -g -e {EVENT} -- {} 20000", program.display());
    run(&directory, &line);
    let report = run(&directory, "report -q a.tl --format folded").says("merged into [other]");
    assert_eq!(weight(&report.stdout, "late"), 5000);
    assert_eq!(weight(&report.stdout, "branching"), 25_000);
}
