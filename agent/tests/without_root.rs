//! The command replays a recording for any user. With no harness, this can also tell whoever runs
//! `cargo test` where the other tests are.

use std::io::Write;
use std::process::{Command, Stdio};

const RECORDING: &[u8] = include_bytes!("../../tests/e2e/recording/version-1.tl");
const REPORTED: &str = include_str!("../../tests/e2e/recording/version-1.jsonl");

fn main() {
    let mut report = Command::new(env!("CARGO_BIN_EXE_tripline"));
    report.args(["report", "--format", "json", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut report = report.spawn().unwrap();
    report.stdin.take().unwrap().write_all(RECORDING).unwrap();
    let output = report.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stdout).unwrap().lines().count(), REPORTED.lines().count());
    eprintln!(
        "The tests against real kernels need root: sudo -E env PATH=\"$PATH\" scripts/test\n"
    );
}
