//! Many captures at once.

use std::fs;

use tripline_tests::service::{Service, Target};

use super::read_whole;

/// Enough for a dispatcher, and for more tasks than keep their threads.
const CAPTURES: usize = 12;
const EVENT: &str = "sched:sched_process_exec";
const MIB: f64 = (1 << 20) as f64;

fn config(numbers: impl Iterator<Item = usize>, targets: &[Target]) -> String {
    let capture = |number: usize| {
        let pid = targets[number % targets.len()].pid();
        format!("[capture.c{number}]\npid = {pid}\nevent = '{EVENT}'\njson = true\n")
    };
    numbers.map(capture).collect()
}

fn list(pid: u32, directory: &str) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(format!("/proc/{pid}/{directory}")).unwrap().flatten()
}

#[test]
fn many_captures_of_one_tracepoint_each_see_their_own_tasks_and_share_the_rest() {
    let mut targets =
        [1, 2].map(|count| Target::start(&vec!["$W lseek --count 1"; count].join(";")));
    let mut service = Service::start(&config(0..CAPTURES, &targets));

    // One table of 4 MiB for each target, where there would be one for each capture.
    let maps = service.metric("tripline_kernel_memory_bytes kind=maps") / MIB;
    assert!((8.0..8.0 + 2.0 * CAPTURES as f64).contains(&maps), "{maps} MiB");
    assert!(service.metric("tripline_kernel_memory_bytes kind=programs") > 0.0);
    assert!(service.metric("tripline_kernel_memory_bytes kind=rings") >= MIB);
    // Only a dispatcher has an array of programs.
    let pid = service.process.pid();
    let infos = list(pid, "fdinfo").filter_map(|it| fs::read_to_string(it.path()).ok());
    let dispatchers = infos.filter(|info| info.contains("map_type:\t3\n")).count();
    assert!(dispatchers == 1 || cfg!(target_arch = "aarch64"), "{dispatchers} dispatchers");

    service.process.wait_for("idle threads to end", |_| list(pid, "task").count() <= 3 * CAPTURES);
    targets.iter_mut().for_each(Target::go);
    // Those that made the tables and the dispatcher go, and others take their places.
    service.reload(&config(5..CAPTURES + 5, &targets));
    targets.iter_mut().for_each(Target::go);

    let files = service.stop();
    for number in 0..CAPTURES + 5 {
        let mut paths = files.files(".jsonl");
        let prefix = format!("c{number}");
        paths.retain(|it| {
            it.file_name().unwrap().to_string_lossy().split(['-', '.']).next() == Some(&prefix)
        });
        let runs = if (5..CAPTURES).contains(&number) { 2 } else { 1 };
        let events = read_whole(&paths).of_type("event").len();
        assert_eq!(events, runs * (1 + number % 2), "{prefix}: {}", files.log);
    }
}
