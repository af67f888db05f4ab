//! Programs at whose exec the kernel removes perf events.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use tempfile::TempDir;
use tripline_tests::guest::{self, Kernel};
use tripline_tests::{tripline_path, workload};

use super::*;

/// A setgid copy of `toil`, which anyone can reach.
fn setgid() -> (TempDir, String) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("toil");
    Command::new("cp").arg(fixture("toil")).arg(&path).run().success();
    chown(&path, None, Some(12345)).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o2755)).unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    (directory, path.display().to_string())
}

#[test]
fn a_launched_one_is_sampled_named_and_watched_without_a_gap() {
    let (_directory, toil) = setgid();
    let events = format!("{FAULTS} -e {EVENT}/call-graph=fp/ -e mem:counter:w");
    let stream = trace(&format!("{events} -- {toil} privileged work child")).run().trace();
    assert!((2 * PAGES..2 * PAGES + 10).contains(&by_worker(&stream, "faults")));
    assert_eq!(by_worker(&stream, &format!("{EVENT}/call-graph=fp/")), 2 * SEEKS);
    assert_eq!(stream.events("mem:counter:w").len(), 2);
    assert!(stream.of_type("lost").iter().all(|it| it["cause"] == "skipped"));
}

#[test]
fn a_descendant_is_sampled_after_a_gap_and_a_watch_by_address_says_that_it_ended() {
    let (_directory, toil) = setgid();
    let script = format!("{toil} privileged wait work child; {toil} work; true");
    let mut agent = trace(&format!("{FAULTS} -e mem:0x1000:w -- sh -c '{script}'")).start().ready();
    agent.wait_for_stderr("It now covers those too");
    agent.send_line();
    let stream = agent.finish().says("mem:0x1000:w has ended in a process").trace();
    assert!((3 * PAGES..3 * PAGES + 15).contains(&by_worker(&stream, "faults")));
    let blind = |event| stream.gaps(event).iter().filter(|it| it["cause"] == "disarmed").count();
    assert_eq!((blind("faults"), blind("mem:0x1000:w")), (1, 2));
}

#[test]
fn an_ordinary_exec_is_no_gap() {
    let script = format!("{0} work; exec {0} child", fixture("toil").display());
    let stream = trace(&format!("{FAULTS} -- sh -c '{script}'")).run().trace();
    assert!(stream.gaps("faults").iter().all(|it| it["cause"] != "disarmed"));
    let counts = counts(counting(&format!("{COUNTERS} -- sh -c '{script}'")).finish());
    assert!(counts[0]["value"] == 2 * SEEKS && counts[0]["incomplete"].is_null(), "{counts:?}");
}

#[test]
fn a_launched_one_is_counted_whole() {
    let (_directory, toil) = setgid();
    for watch in ["", "-e mem:counter:w"] {
        let line = format!("{COUNTERS} {watch} -- {toil} privileged work child");
        let counts = counts(counting(&line).finish());
        assert_eq!(counts[0]["value"], 2 * SEEKS);
        assert!(counts[1]["value"].as_u64() > Some(2 * PAGES as u64));
        assert!(counts.get(2).is_none_or(|it| it["value"] == 2), "{counts:?}");
        assert!(counts.iter().all(|it| it["incomplete"].is_null()), "{counts:?}");
    }
}

#[test]
fn a_descendant_is_counted_again_and_the_count_is_marked() {
    let (_directory, toil) = setgid();
    let mut agent =
        counting(&format!("{COUNTERS} -- sh -c '{toil} privileged wait work child; true'"));
    wait_for_reopening(&mut agent, 1);
    agent.send_line();
    let counts = counts(agent.finish().says("some counts are incomplete"));
    assert_eq!(counts[0]["value"], 2 * SEEKS);
    assert!(counts.iter().all(|it| it["incomplete"].as_str().unwrap().contains("setuid")));
}

#[test]
fn a_user_who_may_not_count_it_is_told_so_and_it_keeps_its_privileges_in_a_guest() {
    guest::on(&[Kernel::V5_10, Kernel::V7_3], || {
        fs::write("/proc/sys/kernel/perf_event_paranoid", "2").unwrap();
        let ((_directory, toil), agent) = (setgid(), tripline_path());
        let stat = |arguments: &str| {
            workload(&format!("confine --nobody -- {agent:?} stat --format json {arguments}")).run()
        };
        for command in [format!("{toil} privileged"), format!("sh -c '{toil} privileged; true'")] {
            let counts = counts(stat(&format!("-e page-faults:u -- {command}")));
            assert!(counts[0]["incomplete"].as_str().unwrap().contains("setuid"));
        }
        assert!(counts(stat("-e page-faults:u -- sh -c 'ls; true'"))[0]["incomplete"].is_null());
        stat(&format!("-e mem:counter:wu -- {toil} privileged"))
            .exits_with(125)
            .says("CAP_SYS_PTRACE");
    });
}

#[test]
fn a_counted_watch_that_an_exec_ends_is_marked() {
    let watched = fixture("watched");
    let counts =
        counts(counting(&format!("-e mem:counter:w,page-faults -- {watched:?} exec")).finish());
    assert!(counts[0]["incomplete"].as_str().unwrap().contains("new program"));
    assert!(counts[1]["incomplete"].is_null());
}
