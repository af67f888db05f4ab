//! A program on a filesystem that stops answering, beside a healthy one. Guests have no FUSE.

use tripline_tests::workload;

use super::*;

#[derive(Clone, Copy, PartialEq)]
enum HangBefore {
    Trace,
    Hits,
    End,
}

/// The seeks that have their caller's name. The server is still hung when the agent has exited.
fn named_seeks(hang: HangBefore) -> (usize, String) {
    let (directory, toil) = (tempfile::tempdir().unwrap(), fixture("toil"));
    let mut server = workload(&format!("fuse {:?} {toil:?}", directory.path())).start().ready();
    let steps = ["lock", "wait", "work", "wait"];
    let mut remote = Command::new("nsenter");
    remote.args(["-m", "-t", &server.pid().to_string()]).arg(directory.path().join("app"));
    let mut targets = [remote, Command::new(toil)].map(|mut it| it.args(steps).start().ready());
    let mut hang_if = |now| {
        if hang == now {
            server.send_line();
            server.wait_for_stderr("workload: hung");
        }
    };
    hang_if(HangBefore::Trace);
    let pids = format!("{},{}", targets[0].pid(), targets[1].pid());
    let mut agent = trace(&format!("-g -e {EVENT} -p {pids}")).start().armed();
    hang_if(HangBefore::Hits);
    targets.iter_mut().for_each(Running::send_line);
    agent.wait_for("every seek", |it| it.stdout().matches(r#""fd":1000"#).count() == 2 * SEEKS);
    hang_if(HangBefore::End);
    let finished = agent.interrupt();
    drop(server);
    let stderr = finished.stderr.clone();
    (by_worker(&finished.trace(), EVENT), stderr)
}

#[test]
fn a_hung_filesystem_costs_only_its_own_names() {
    for hang in [HangBefore::Trace, HangBefore::Hits] {
        let (named, stderr) = named_seeks(hang);
        assert_eq!(named, SEEKS);
        assert!(stderr.contains("its filesystem does not answer"), "{stderr}");
    }
}

#[test]
fn one_that_answers_gives_names_and_its_later_hang_does_not_hold_up_the_exit() {
    assert_eq!(named_seeks(HangBefore::End).0, 2 * SEEKS);
}
