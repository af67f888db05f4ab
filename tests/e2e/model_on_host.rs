//! Checks `tests/model/ordering.pml` exhaustively, and that it fails without each of its rules.

use std::process::Command;

use tripline_tests::Run;

const LATE: &str = "assertion violated (stamp[";
const NOT_ONCE: &str = "assertion violated  !(delivered[";
const NEVER_DELIVERED: &str = "assertion violated delivered[";

/// The checker's report on the model with these options defined.
fn check(options: &str, optimisation: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let mut spin = Command::new("spin");
    spin.args(options.split(' ').map(|option| format!("-D{option}")));
    spin.args(["-run", optimisation, "-DSAFETY", "-w22", "-n"]);
    spin.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/model/ordering.pml"));
    spin.current_dir(&directory).run().success().stdout
}

#[test]
fn the_protocol_holds() {
    for options in ["X86", "X86 SLEEP", "ARM64", "ARM64 SLEEP"] {
        let report = check(options, "-O1");
        let complete = !report.contains("not completed") && !report.contains("too small");
        assert!(complete && report.contains("errors: 0"), "{options}:\n{report}");
    }
}

#[test]
fn each_rule_is_needed() {
    for (options, failure) in [
        ("X86 NO_DEPTH_CHECK", LATE),
        ("X86 CLOCK_BEFORE_RAISE", LATE),
        ("X86 LENGTH_BEFORE_DEPTH", LATE),
        ("X86 NO_FENCE_AFTER_CLOCK", LATE),
        ("X86 PROOF_DESPITE_OTHER_WRITERS", LATE),
        ("X86 HEAD_AFTER_RELEASE", LATE),
        ("X86 SLEEP NEWS_BEFORE_DEPTH", NEVER_DELIVERED),
        ("ARM64 IDLE_SHORTCUT", LATE),
        ("ARM64 NO_INTERRUPT", LATE),
        ("ARM64 NO_SECOND_LOOK", LATE),
        ("ARM64 SECOND_LOOK_FROM_AFAR", LATE),
        // A stale length overwrites a record, or sends again one that the reader has taken.
        ("ARM64 NO_ADDRESS_DEPENDENCY", NEVER_DELIVERED),
        ("ARM64 NO_ADDRESS_DEPENDENCY MAY_LOSE", NOT_ONCE),
    ] {
        // These searches end early, so compiling the checker is most of the work.
        let report = check(options, "-O0");
        assert!(report.contains(failure), "{options}:\n{report}");
    }
}
