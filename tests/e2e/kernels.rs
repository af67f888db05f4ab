//! Kernels that differ from this one: in features, in layouts, and in what is a module.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use tripline_tests::guest::{self, Kernel};
use tripline_tests::lseek::EVENT;
use tripline_tests::{Run, Stream, fixture, tripline, tripline_path, workload};

use crate::stacks::assert_calls;

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).env("T", tripline_path());
    command
}

/// Whether an agent that this line starts has a raw program on system calls, by the kernel's word.
fn uses_raw_tracepoints(mut prefix: Command) -> bool {
    let mut target = workload("lseek --count 3 --wait").start().ready();
    let line = format!("trace -v --format json -e {EVENT} -p {}", target.pid());
    let agent = prefix.arg(tripline_path()).args(line.split(' ')).start().armed();
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", agent.pid())).unwrap().flatten();
    let is_raw = (descriptors.filter_map(|it| fs::read_to_string(it.path()).ok()))
        .any(|info| info.contains("tp_name:\tsys_enter"));
    target.send_line();
    let verb = if is_raw { "has" } else { "lacks" };
    let trace = agent.finish().says(&format!("the kernel {verb} raw-syscalls")).trace();
    assert_eq!(trace.integers(EVENT, "offset"), [0, 1, 2]);
    is_raw
}

/// The releases that brought each feature, and the boot log, are the oracle.
#[test]
fn the_features_found_are_those_of_the_release() {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let release = Vec::from_iter(release.split('.').take(2).map(|it| it.parse::<u32>().unwrap()));
    let since = |major, minor| release >= vec![major, minor];
    let log = Command::new("dmesg").run().stdout;
    let command_line = fs::read_to_string("/proc/cmdline").unwrap();
    let never_preempts = command_line.contains("preempt=none")
        && (log.contains("Dynamic Preempt: none") || !log.contains("Dynamic Preempt"));
    let expected = BTreeMap::from([
        ("raw-syscalls", !since(7, 0) || never_preempts),
        ("direct-loads", since(5, 11)),
        ("symbol-printing", since(5, 13)),
        ("remove-on-exec", since(5, 13)),
        ("task-registers", since(5, 15)),
        ("skip-counts", since(6, 7)),
    ]);
    // Before Linux 5.11, this one's maps count against the locked memory of every process of root's.
    let _other = tripline(&format!("trace --format json -e {EVENT} -- cat")).start().armed();
    let checks = Stream::parse(&tripline("doctor --format json").run().success().stdout).lines;
    for (name, is_expected) in &expected {
        let check = checks.iter().find(|it| it["name"] == *name).unwrap();
        assert!(check["found"] == *is_expected && check["path"].is_string(), "{check}");
    }
    assert_eq!(uses_raw_tracepoints(Command::new("env")), expected["raw-syscalls"]);
}

#[test]
fn a_kernel_that_may_preempt_gets_the_safe_path_on_host() {
    let is_raw = uses_raw_tracepoints(Command::new("env"));
    let mut pinned = Command::new("taskset");
    pinned.args(["-c", "0"]);
    assert_eq!(uses_raw_tracepoints(pinned), is_raw);

    let says = tripline("doctor").run().success().stdout;
    let needs_no_trial = says.contains("run with preemption off");
    assert_eq!(
        uses_raw_tracepoints(workload("confine --deny sched_setaffinity --")),
        needs_no_trial
    );
    let mut asked = Command::new("env");
    asked.arg("TRIPLINE_WITHOUT=raw-syscalls");
    assert!(!uses_raw_tracepoints(asked));
}

/// Such a kernel answers EINVAL to a program that calls a helper it does not know.
#[test]
fn a_kernel_that_is_too_old_is_told_so() {
    let mut old = workload("confine --deny bpf --errno 22 --");
    let run = old.arg(tripline_path()).args(["trace", "-e", EVENT, "--", "true"]).run();
    assert!(!run.says("needs the eBPF of Linux 5.10 or later").status.success());
}

#[test]
fn the_release_name_decides_nothing_on_host() {
    let found = |prefix| shell(&format!("{prefix} $T doctor | grep -E '^(has|lacks)|eBPF'")).run();
    assert_eq!(found("setarch --uname-2.6").success().stdout, found("").success().stdout);
}

#[test]
fn guest_every_switch_out_has_its_switch_in() {
    guest::on(&[Kernel::RealTime, Kernel::V6_1], every_switch_out_has_its_switch_in);
}

fn every_switch_out_has_its_switch_in() {
    let mut target = workload("lseek --count 20 --rate 200 --wait").start().ready();
    let pid = i64::from(target.pid());
    let line = format!("trace --format json -e sched:sched_switch -p {pid}");
    let agent = tripline(&line).start().armed();
    target.send_line();
    let trace = agent.finish().trace();
    let count = |field| {
        trace.integers("sched:sched_switch", field).into_iter().filter(|&it| it == pid).count()
    };
    let (ins, outs) = (count("next_pid"), count("prev_pid"));
    let skipped = trace.gaps("sched:sched_switch").len();
    assert!(ins > 0 && ins.abs_diff(outs) <= 1 + skipped, "{ins} in and {outs} out");
}

#[test]
fn a_format_from_clang_has_its_strings_and_paths_on_host() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"
        mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing
        format=/sys/kernel/tracing/events/syscalls/sys_enter_openat/format
        sed 's/char \* filename/char __attribute__((btf_type_tag("user"))) * filename/' $format >format
        grep -q btf_type_tag format
        mount --bind format $format
        $T trace --format json -e syscalls:sys_enter_openat --path "$PWD/format" -- cat ./format >out
        grep '^{' out"#;
    let mut unshare = Command::new("unshare");
    unshare.args(["-m", "sh", "-ec", script]).env("T", tripline_path()).current_dir(&directory);
    let trace = unshare.run().trace();
    let opens = trace.events("syscalls:sys_enter_openat");
    assert_eq!(Vec::from_iter(opens.iter().map(|it| &it["fields"]["filename"])), ["./format"]);
}

/// The kernel checks a precise event's attribute in the same way whatever its PMU.
#[test]
fn a_precise_event_has_stacks_and_interrupts_for_each_sample_on_host() {
    let mut command = tripline("trace -vv --format json -e cpu-clock:upp -c 1000000 -g --");
    let run = command.arg(fixture("calls")).arg("spin").run();
    let mut dumps = run.stderr.split("perf_event_attr:").filter(|it| it.contains("precise_ip"));
    let wakes = |line: &str| line.contains("wakeup_events") && line.ends_with(" 1");
    assert!(dumps.any(|it| it.contains("CALLCHAIN") && it.lines().any(wakes)), "{}", run.stderr);
    let trace = run.trace();
    let ticks = trace.events("cpu-clock:upp");
    assert_calls(ticks[ticks.len() / 2], &["spin", "main"]);
}

#[test]
fn libc_means_a_process_own_under_its_old_name_on_host() {
    let directory = tempfile::tempdir().unwrap();
    let copy = "cp /lib/$(uname -m)-linux-gnu/libc.so.6 libc-2.31.so; ln -s libc-2.31.so libc.so.6";
    shell(copy).current_dir(&directory).run().success();
    for name in ["libc", "libc.so.6"] {
        let mut target = workload("lseek --count 3 --wait");
        let mut target = target.env("LD_LIBRARY_PATH", directory.path()).start().ready();
        let line =
            format!("trace --format json -e uprobe:{name}:lseek/name=it/ -p {}", target.pid());
        let agent = tripline(&line).start().armed();
        target.send_line();
        assert_eq!(agent.finish().trace().events("it").len(), 3, "{name}");
    }
}

#[test]
fn guest_a_module_has_its_constants_signatures_and_types() {
    guest::on(&[Kernel::RealTime], || {
        let load = "for it in scsi_common scsi_mod fuse; do insmod $it.ko; done";
        shell(load).current_dir("/modules").run().success();

        // An export holds the format as text, with the values that were found.
        let format = "/sys/kernel/tracing/events/scsi/scsi_dispatch_cmd_start/format";
        assert!(fs::read_to_string(format).unwrap().contains("{ SCSI_PROT_READ_INSERT,"));
        let export = "$T record -o a.tl -e scsi:scsi_dispatch_cmd_start -- true
                      $T report a.tl --format perf-data -o a.data";
        shell(export).run().success();
        let exported = fs::read("a.data").unwrap();
        assert!(String::from_utf8_lossy(&exported).contains("{ (1), \"SCSI_PROT_READ_INSERT\" }"));

        let line = "trace --format json -e kprobe:fuse_dev_open/name=open/ -- sh -c ': </dev/fuse'";
        let trace = tripline(line).run().trace();
        let fields = trace.events("open")[0]["fields"].as_object().unwrap();
        assert_eq!(Vec::from_iter(fields.keys()), ["arg0", "arg1"]);

        let watch = "doctor -e mem:fuse_conn_list.max_read@kernel:w/type=fuse_conn/";
        tripline(watch).run().success();
    });
}
