//! A cgroup that is removed and made again.

use std::fs;
use std::path::PathBuf;

use tripline_tests::{Signal, guest, wait_until};

use super::*;

/// The cgroup `app`, in a parent of its own.
pub struct Cgroup {
    parent: PathBuf,
    pub path: String,
}

impl Cgroup {
    pub fn new(name: &str) -> Self {
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let root = mounts.lines().find(|it| it.contains(" cgroup2 ")).unwrap().split(' ').nth(1);
        if guest::current().is_some() {
            // The kernel hands the perf_event controller down only once another is enabled.
            fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+pids").unwrap();
        }
        let parent = PathBuf::from(format!("{}/{name}-{}", root.unwrap(), std::process::id()));
        let this = Self { path: parent.join("app").display().to_string(), parent };
        fs::create_dir_all(&this.path).unwrap();
        this
    }

    /// A shell line that runs in a cgroup beside or below `app`, or in that itself.
    pub fn command(&self, within: &str, line: &str) -> Command {
        let cgroup = self.parent.join(within);
        fs::create_dir_all(&cgroup).unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("echo $$ > {cgroup:?}/cgroup.procs; exec {line}")]);
        command
    }

    fn work(&self, within: &str) {
        self.command(within, &format!("{:?} work", fixture("toil"))).run().success();
    }

    fn remove(&self) {
        for within in ["app/below", "app", "apple", "other/app", "other", ""] {
            let cgroup = self.parent.join(within);
            wait_until("the cgroup is empty", || {
                fs::remove_dir(&cgroup).is_ok() || !cgroup.exists()
            });
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.remove();
    }
}

#[test]
fn a_trace_follows_it_from_its_first_event_and_takes_in_no_namesake() {
    let cgroup = Cgroup::new("traced");
    let agent = trace(&format!("--cgroup {} -e {EVENT} {FAULTS}", cgroup.path)).start().armed();
    cgroup.work("app");
    // The programs need no help from the agent.
    agent.signal(Signal::STOP);
    cgroup.remove();
    for within in ["app/below", "app", "apple", "other/app"] {
        cgroup.work(within);
    }
    agent.signal(Signal::CONT);
    let stream = agent.interrupt().trace();
    assert_eq!(seeks(&stream), 3 * SEEKS);
    assert!((3 * PAGES..3 * PAGES + 15).contains(&by_worker(&stream, "faults")));
}

#[test]
fn counters_follow_it_and_are_marked_only_if_it_ran_first() {
    let cgroup = Cgroup::new("counted");
    let mut agent = counting(&format!("--cgroup {} {COUNTERS}", cgroup.path));
    cgroup.work("app");
    cgroup.remove();
    fs::create_dir_all(&cgroup.path).unwrap();
    wait_for_reopening(&mut agent, 1);
    cgroup.work("app/below");
    cgroup.work("apple");
    let whole = counts(agent.interrupt());
    assert!(whole[0]["value"] == 2 * SEEKS && whole[0]["incomplete"].is_null(), "{whole:?}");

    let agent = counting(&format!("--cgroup {} {COUNTERS}", cgroup.path));
    crate::stacks::stop(&agent);
    cgroup.remove();
    cgroup.work("app");
    agent.signal(Signal::CONT);
    let late = counts(agent.interrupt());
    assert!(late[0]["incomplete"].as_str().unwrap().contains("cgroup"), "{late:?}");
}
