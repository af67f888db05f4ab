//! Each refusal is provoked for real: its cause must be named, and its fix must then work.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tripline_tests::guest::{self, Guest, Kernel};
use tripline_tests::{Finished, Run, Stream, tripline, tripline_path, workload};

const GENERIC: &str = "the kernel's generic checks";
const BREAKPOINT: &str = "the breakpoint driver";

fn doctor(arguments: &str) -> Command {
    tripline(&format!("doctor --format json {arguments}"))
}

/// Tripline under `workload confine`.
fn confined(confinement: &str, arguments: &str) -> Command {
    workload(&format!("confine {confinement} -- {} {arguments}", tripline_path().display()))
}

/// Asserts who refused and why, and returns the fix.
#[track_caller]
fn refused(mut doctor: Command, by: &str, cause: &str) -> String {
    let checks = Stream::parse(&doctor.run().exits_with(1).stdout).lines;
    let check = checks.iter().find(|check| check["ok"] == Value::Bool(false)).unwrap();
    assert_eq!(check["refused_by"], by, "{check}");
    assert!(check["cause"].as_str().unwrap().contains(cause), "{check}");
    check["fix"].as_str().unwrap().to_owned()
}

#[track_caller]
fn suggested_watches_open(event: &str, cause: &str) {
    let fix = refused(doctor(&format!("-e {event}")), BREAKPOINT, cause);
    for watch in fix.strip_prefix("watch ").unwrap().split(", or ") {
        doctor(&format!("-e {watch}")).run().success();
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_watch_of_the_wrong_shape() {
    let run = tripline("stat -e mem:0x1001/8:w -- true").run().exits_with(125);
    let expected = "\
error: cannot open mem:0x1001/8:w (EINVAL)
  refused by: the breakpoint driver
  cause: an 8-byte watch must be aligned to 8 bytes on x86
  fix: watch mem:0x1000/8:w, or mem:0x1001/1:w
";
    assert_eq!(run.stderr, expected);
    suggested_watches_open("mem:0x1002/4:w", "aligned to 4 bytes");
    suggested_watches_open("mem:0x1000/3:w", "1, 2, 4 or 8 bytes long on x86, not 3");
    suggested_watches_open("mem:0x1000/64:w", "not 64");
    suggested_watches_open("mem:0x1000:r", "cannot watch reads alone");
    suggested_watches_open("mem:0x1001/2:r", "reads alone, and a 2-byte watch must be aligned");
    suggested_watches_open("mem:0x1000/1:x", "execute watch has length 8");
}

#[test]
#[cfg(target_arch = "aarch64")]
fn a_watch_of_the_wrong_shape() {
    suggested_watches_open("mem:0x1001/8:w", "one aligned 8-byte word");
    suggested_watches_open("mem:0x1000/64:w", "one aligned 8-byte word");
    assert_eq!(
        refused(doctor("-e mem:0xffff800080000000/8:w"), BREAKPOINT, "only on whole CPUs"),
        "use -a or -C"
    );
    // Another test may have all the slots for a moment.
    let opens = || doctor("-e mem:0xffff800080000000/8:w -a").run().status.success();
    tripline_tests::wait_until("the fix works", opens);
}

#[test]
fn watches_out_of_slots() {
    let watches = |count| format!("-e {}", vec!["mem:0x1000/8:w"; count].join(","));
    let fix =
        refused(doctor(&watches(5)), BREAKPOINT, "has 4 watch slots, and these watches need more");
    assert!(fix.starts_with("use at most 4"), "{fix}");
    tripline(&format!("stat {} -- true", watches(5)))
        .run()
        .exits_with(125)
        .says("has 4 watch slots");

    let target = workload("lseek --wait").start().ready();
    let on_target = |count| format!("{} -p {}", watches(count), target.pid());
    let mut holder = tripline(&format!("stat -v {}", on_target(4))).start();
    holder.wait_for_stderr("counting\n");
    refused(doctor(&on_target(1)), BREAKPOINT, "another process holds them all, probably ");
    holder.interrupt().success();
    doctor(&on_target(4)).run().success();
}

#[test]
fn a_rate_above_the_limit() {
    let fix = refused(
        doctor("-e cpu-clock -F 9000000"),
        GENERIC,
        "above kernel.perf_event_max_sample_rate",
    );
    let rate = fix.strip_prefix("use ").unwrap().split(',').next().unwrap();
    doctor(&format!("-e cpu-clock {rate}")).run().success();
}

#[test]
fn a_missing_process_or_cpu() {
    refused(doctor("-e cs -p 2147483647"), GENERIC, "no running process or thread 2147483647");
    let fix = refused(doctor("-e cs -C 9999"), GENERIC, "no CPU 9999");
    doctor(&format!("-e cs {}", fix.strip_prefix("choose from ").unwrap())).run().success();
}

#[test]
fn the_descriptor_limit() {
    let under = |limit| {
        let stat =
            format!("{} stat -e {} -- true", tripline_path().display(), ["cs"; 40].join(","));
        Command::new("sh").args(["-c", &format!("ulimit -n {limit}; {stat}")]).run()
    };
    under(30).exits_with(125).says("(EMFILE)").says("hard limit of 30").says("ulimit -n");
    under(90).success();
}

#[test]
fn seccomp() {
    let doctor = "doctor --format json -e cs";
    refused(
        confined("--deny perf_event_open", doctor),
        GENERIC,
        "a seccomp filter blocks perf_event_open",
    );
    confined("--deny bpf", doctor).run().success();
}

/// Emulated x86 CPUs have no msr PMU.
#[test]
#[cfg(target_arch = "x86_64")]
fn what_a_driver_cannot_do_on_host() {
    let msr = "the msr driver";
    assert_eq!(
        refused(doctor("-e msr/tsc/u"), msr, "user and kernel mode apart"),
        "drop the u, k and h modifiers"
    );
    assert_eq!(
        refused(doctor("-e msr/tsc/ -c 1000"), msr, "not sample"),
        "count it with `tripline stat`"
    );
    refused(doctor("-e msr/event=0x99/"), msr, "no event with config 0x99");
    tripline("stat -e msr/tsc/ -- true").run().success();
}

fn write(path: &str, value: &str) {
    fs::write(path, value).unwrap();
}

#[test]
fn what_an_old_virtual_machine_lacks_in_a_guest() {
    Guest::new(Kernel::V5_10).boot_arguments("maxcpus=2").test(|| {
        let fix = refused(doctor("-e cycles"), GENERIC, "no CPU PMU");
        assert!(fix.contains("cpu-clock"), "{fix}");
        refused(
            doctor("-e software/config3=1/"),
            GENERIC,
            "too new for this kernel, which does not know config3",
        );
        doctor("-e cpu-clock,software/config=0/").run().success();

        let fix = refused(doctor("-e cs -C 3"), GENERIC, "CPU 3 is offline");
        Command::new("sh").args(["-c", fix.split('`').nth(1).unwrap()]).run().success();
        doctor("-e cs -C 3").run().success();

        refused(doctor("-e mem:jiffies_64@kernel/8:wu"), BREAKPOINT, "in user mode alone");
        doctor("-e mem:jiffies_64@kernel/8:w,kprobe:vfs_read").run().success();
        let trace = "trace -e mem:0x1000/8:w";
        let refusal = with_little_locked_memory("--nobody SYS_ADMIN", trace).exits_with(125);
        refusal.says("cannot create the eBPF map").says("before Linux 5.11 eBPF counts against it");
        with_little_locked_memory("", trace).success();

        // What a kernel without kprobes shows of itself.
        let hide = "mkdir /tmp/empty && mount -o bind /tmp/empty /sys/devices/kprobe";
        Command::new("sh").args(["-c", hide]).run().success();
        refused(doctor("-e kprobe:vfs_read"), GENERIC, "this kernel has no kprobes");
    });
}

#[test]
fn missing_privileges_in_a_guest() {
    guest::on(&[Kernel::V6_12], || {
        let doctor = |confinement, events: &str| {
            confined(confinement, &format!("doctor --format json {events}"))
        };
        let (user, perfmon) = ("--nobody", "--nobody PERFMON");

        for confinement in [user, perfmon] {
            let fix = refused(doctor(confinement, "-e cs:u"), GENERIC, "perf_event_paranoid is 3");
            assert!(fix.contains("paranoid=2") && fix.contains("CAP_SYS_ADMIN"), "{fix}");
        }
        doctor("--nobody SYS_ADMIN", "-e cs -a").run().success();
        write("/proc/sys/kernel/perf_event_paranoid", "2");

        let fix = refused(doctor(user, "-e faults"), GENERIC, "kernel mode needs CAP_PERFMON");
        assert!(fix.starts_with("add the modifier :u"), "{fix}");
        doctor(user, "-e faults:u").run().success();
        confined(user, "stat -- true").run().success().says("user mode only");
        for (confinement, events, cause) in [
            (user, "-e faults:u -a", "a whole CPU"),
            (user, "-e faults:u -p 1 --no-inherit", "task 1 is another user's"),
            ("--nobody BPF", "-e faults", "which this process lacks"),
            ("--user-namespace", "-e faults", "held in a user namespace do not count"),
        ] {
            assert!(refused(doctor(confinement, events), GENERIC, cause).contains("CAP_PERFMON"));
            doctor(perfmon, events).run().success();
        }
        let kernel_watch = "-e mem:0xffff888000001000/8:w";
        refused(doctor(perfmon, kernel_watch), BREAKPOINT, "needs CAP_SYS_ADMIN");
        doctor("--nobody SYS_ADMIN", kernel_watch).run().success();

        write("/sys/kernel/security/lockdown", "integrity");
        doctor("", "-e kprobe:vfs_read").run().success();
        write("/sys/kernel/security/lockdown", "confidentiality");
        doctor("", "-e faults,mem:0x1000/8:w").run().success();
        refused(
            doctor("", "-e kprobe:vfs_read"),
            "the kprobe driver",
            "lockdown is at confidentiality",
        );
    });
}

const TRACE: &str = "trace -e syscalls:sys_enter_lseek";

/// Runs `tripline` confined, under a hard limit of 64 KiB of locked memory.
fn with_little_locked_memory(confinement: &str, arguments: &str) -> Finished {
    let script =
        format!("ulimit -l 64; workload confine {confinement} -- tripline {arguments} -- true");
    Command::new("sh").args(["-c", &script]).run()
}

#[test]
fn what_a_trace_needs_in_a_guest() {
    guest::on(&[Kernel::V6_12], || {
        write("/proc/sys/kernel/perf_event_paranoid", "2");
        Command::new("chmod").args(["a+rx", "/sys/kernel/tracing"]).run().success();
        Command::new("mount")
            .args(["-o", "remount,gid=65534", "/sys/kernel/tracing"])
            .run()
            .success();
        let trace = |confinement| confined(confinement, &format!("{TRACE} -m 64K -- true")).run();
        for (confinement, cause) in [
            ("--nobody", "tracing needs CAP_BPF and CAP_PERFMON, which"),
            ("--nobody PERFMON", "tracing needs CAP_BPF, which"),
            ("--nobody BPF", "tracing needs CAP_PERFMON, which"),
            ("--user-namespace", "held in a user namespace do not count"),
            ("--deny bpf", "a seccomp filter blocks bpf"),
        ] {
            trace(confinement).exits_with(125).says(GENERIC).says(cause);
        }
        let both = "--nobody PERFMON,BPF";

        let refusal = with_little_locked_memory(both, &format!("{TRACE} -m 8M"));
        refusal.exits_with(125).says("locked-memory limit of 64 KiB").says("fix: use -m 512K, or ");
        with_little_locked_memory(both, &format!("{TRACE} -m 512K")).success();
        with_little_locked_memory("--nobody PERFMON,BPF,IPC_LOCK", &format!("{TRACE} -m 8M"))
            .success();

        write("/sys/kernel/security/lockdown", "confidentiality");
        trace("")
            .exits_with(125)
            .says("cannot load the eBPF program")
            .says("lockdown is at confidentiality");
    });
}
