//! Checks `tests/model/ordering.pml` exhaustively, and that it fails without each of its rules.

use std::process::Command;

use tripline_tests::Run;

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
    for options in [
        "X86 NO_DEPTH_CHECK",
        "X86 CLOCK_BEFORE_RAISE",
        "X86 LENGTH_BEFORE_DEPTH",
        "X86 NO_FENCE_AFTER_CLOCK",
        "X86 PROOF_DESPITE_OTHER_WRITERS",
        "X86 HEAD_AFTER_RELEASE",
        "X86 SLEEP NEWS_BEFORE_DEPTH",
        "ARM64 IDLE_SHORTCUT",
        "ARM64 NO_INTERRUPT",
        "ARM64 NO_SECOND_LOOK",
        "ARM64 SECOND_LOOK_FROM_AFAR",
        "ARM64 NO_ADDRESS_DEPENDENCY",
    ] {
        // These searches end early, so compiling the checker is most of the work.
        let report = check(options, "-O0");
        assert!(report.contains("assertion violated"), "{options}:\n{report}");
    }
}
