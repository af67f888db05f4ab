//! `tripline doctor`

use tripline_tests::{Run, Stream, fixture, guest, tripline};

#[test]
fn each_capability_works_or_has_a_fix() {
    let checks = Stream::parse(&tripline("doctor --format json").run().success().stdout).lines;
    let may_be_missing: &[_] = match guest::current() {
        Some(_) => &["hardware counters"],
        None => &["hardware counters", "kprobes", "kernel variables"],
    };
    assert!(checks.len() > 10);
    for check in checks {
        let has_a_fix =
            may_be_missing.iter().any(|name| check["name"] == *name) && check["fix"].is_string();
        assert!(check["ok"] == true || has_a_fix, "{check}");
    }
}

#[test]
fn every_given_event_gets_a_verdict() {
    let run = tripline("doctor -e cs,software/config=99/,sched:sched_swich,mem:0x1000/8:w")
        .run()
        .exits_with(1);
    let verdicts: Vec<_> = run.stdout.lines().filter(|line| !line.starts_with(' ')).collect();
    assert_eq!(
        verdicts,
        [
            "ok    cs",
            "FAIL  software/config=99/",
            "FAIL  sched:sched_swich",
            "ok    mem:0x1000/8:w"
        ]
    );
    assert!(run.stdout.contains("did you mean sched:sched_switch?"), "{}", run.stdout);
}

#[test]
fn a_command_is_only_looked_into() {
    let run =
        tripline(&format!("doctor -e mem:counter:w -- {} threads", fixture("watched").display()))
            .run();
    let run = run.success();
    assert_eq!(run.stdout, "ok    mem:counter:w\n");
    assert!(!run.stderr.contains("workload: ready"), "{}", run.stderr);
}
