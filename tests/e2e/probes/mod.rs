//! Function probes, USDT probes and sampled events.

mod placement;
mod returns;
mod values;

use std::process::Command;

use serde_json::{Value, json};
use tripline_tests::guest::{self, Kernel};
use tripline_tests::{Finished, Run, Stream, fixture, tripline};

use crate::stacks::{assert_calls, symbols};

/// `APP` in the options is the program's path.
fn run(program: &str, options: &str, mode: &str) -> Finished {
    let path = fixture(program).display().to_string();
    tripline(&format!("trace --format json {options} -- APP {mode}").replace("APP", &path)).run()
}

fn fields(stream: &Stream, name: &str) -> Value {
    stream.events(name).iter().map(|it| it["fields"].clone()).collect()
}

#[test]
fn arguments_and_results_have_their_declared_types() {
    let probes = "-e uprobe:APP:price/name=in,arg0=str/ -e uretprobe:APP:price/name=out/";
    let stream = run("calls", probes, "price").trace();
    let expected = json!([
        {"arg0": "apple", "arg1": 2},
        {"arg0": "pear", "arg1": -1},
        {"arg0": null, "arg1": 0},
    ]);
    assert_eq!(fields(&stream, "in"), expected);
    assert_eq!(stream.integers("out", "retval"), [6, -3, 0]);
}

/// A kernel that gave the program one stack for each CPU would crash here.
#[test]
fn threads_preempt_each_other_inside_a_probe_in_a_guest() {
    guest::Guest::new(Kernel::V7_3).cpus(1).test(|| {
        let probe = "-e uprobe:libc:lseek/name=it,arg0=s32,arg1=s64/ --filter 'arg0 >= 1000'";
        let line =
            format!("trace --format json {probe} -- workload lseek --count 3000 --threads 4");
        let counts = tripline(&line).run().trace().counts("it").clone();
        assert_eq!(counts["hits"].as_u64().unwrap() - counts["filtered"].as_u64().unwrap(), 12_000);
    });
}

#[test]
fn filters_see_arguments() {
    let probes = "-e uprobe:APP:price/name=in,arg0=str/ --filter 'arg0 ~ \"p*\" && arg1 != 0' \
                  -e uretprobe:APP:price/name=out,retval=s32/ --filter 'retval < 0'";
    let stream = run("calls", probes, "price").trace();
    assert_eq!(
        (stream.integers("in", "arg1"), stream.integers("out", "retval")),
        (vec![-1], vec![-3])
    );
    assert_eq!(stream.counts("in")["filtered"], 2);
}

#[test]
fn a_usdt_probe_fires_at_each_site_behind_its_semaphore() {
    let stream = run("calls", "-e usdt:APP:shop:sale/name=sale,arg0=str/", "price").trace();
    let sales = fields(&stream, "sale");
    assert_eq!(sales.as_array().unwrap().len(), 6);
    assert_eq!(sales[1], json!({"arg0": "receipt", "arg1": -7, "arg2": 20}));
    assert_eq!(sales[2], json!({"arg0": "pear", "arg1": -1, "arg2": 40}));
}

#[test]
fn a_probe_follows_children_and_has_its_callers_in_its_stack() {
    let app = fixture("calls").display().to_string();
    let options = format!("trace --format json -g -e uprobe:{app}:middle/name=it/");
    let stream = tripline(&format!("{options} -- sh -c '{app} 2; {app} 3'")).run().trace();
    assert_eq!(stream.events("it").len(), 5);
    assert_calls(stream.events("it")[0], &["middle", "outer", "main"]);
}

#[test]
fn a_probe_reports_only_the_traced_process() {
    let mut target = Command::new(fixture("calls")).arg("wait").start().ready();
    let probe = format!("uprobe:{}:leaf/name=it/", fixture("calls").display());
    let agent =
        tripline(&format!("trace --format json -e {probe} -p {}", target.pid())).start().armed();
    Command::new(fixture("calls")).arg("5").run().success();
    target.send_line();
    target.finish().success();
    assert_eq!(agent.finish().trace().counts("it")["hits"], 1);
}

#[test]
fn a_probe_that_cannot_work_is_explained() {
    for (program, probe, explanation) in [
        ("calls_go", "uretprobe:APP:price/return=kernel/", "would crash this Go program"),
        ("calls", "uprobe:APP:prise", "did you mean `price`?"),
        ("calls", "uprobe:APP:price/arg0=text/", "takes one of u8"),
        ("calls", "uretprobe:APP:price/arg0=str/", "its fields are: retval"),
        ("calls", "uprobe:APP:price+0x100000", "past the function's"),
        ("calls", "uretprobe:APP:price/return=fast/", "takes only `kernel`"),
        ("passing", "uretprobe:APP:half/retval=s64/", "its fields are: none"),
        ("calls", "usdt:APP:shop:refund", "shop:sale"),
        ("calls", "uprobe:/dev/null:main", "not a regular file"),
        ("calls_stripped", "uprobe:APP:price", "stripped"),
    ] {
        run(program, &format!("-e {probe}"), "1").exits_with(125).says(explanation);
    }
}

#[test]
fn sampled_events_come_at_their_period() {
    let stream = run("calls", "-e cpu-clock:u/period=1000000/ -e page-faults -c 2", "spin").trace();
    let ticks = stream.events("cpu-clock:u/period=1000000/");
    assert!(ticks.iter().all(|it| it["fields"]["period"] == 1_000_000));
    assert!(ticks.iter().any(|it| symbols(it) == ["spin"]), "{ticks:?}");
    let faults = stream.integers("page-faults", "period");
    assert!(faults.len() > 10 && faults.iter().all(|&it| it == 2), "{faults:?}");
}

#[test]
fn kernel_functions_are_probed_in_a_guest() {
    guest::on(&[Kernel::V5_10, Kernel::V7_3], || {
        let probes = "-e kprobe:do_sys_openat2/name=in,arg1=str/ --filter 'arg1 == \"/absent\"' \
                      -e kretprobe:do_sys_openat2/name=out/ --filter 'retval == -2' -g";
        let line = format!("trace --format json {probes} -- sh -c 'cat /absent; true'");
        let stream = tripline(&line).run().trace();
        let open = *stream.events("in").last().unwrap();
        assert_eq!(
            (&open["fields"]["arg0"], &open["fields"]["arg1"]),
            (&json!(-100), &json!("/absent"))
        );
        assert_eq!(symbols(open)[0], "do_sys_openat2");
        assert_eq!(stream.integers("out", "retval").last(), Some(&-2));

        let mixed = "-e cpu-clock,sched:sched_switch,mem:0x0 -C 0 -d 300ms";
        let stream = tripline(&format!("trace --format json {mixed}")).run().trace();
        assert!(!stream.events("cpu-clock").is_empty());
        assert!(stream.of_type("event").iter().all(|it| it["cpu"] == 0));

        // Last, since under this limit an idle CPU is throttled at its first sample.
        std::fs::write("/proc/sys/kernel/perf_event_max_sample_rate", "250").unwrap();
        let stream = run("calls", "-e cpu-clock/name=fast,period=500000/", "spin").trace();
        assert!(stream.gaps("fast").iter().any(|it| it["cause"] == "throttled"));
    });
}
