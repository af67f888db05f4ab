//! Whose span it is, where it ends, and what is left open.

mod disk;
mod interrupts;
mod minimum;
mod pairing;
mod scheduler;
mod unfinished;

use std::process::Command;

use serde_json::Value;
use tripline_tests::{Finished, Run, Running, Stream, fixture};

const MILLISECOND: u64 = 1_000_000;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}

fn parse(finished: &Finished) -> Stream {
    let stream = Stream::parse(&finished.stdout);
    stream.assert_ordered();
    stream
}

fn program(name: &str) -> String {
    fixture(name).display().to_string()
}

/// `waits`, once it says that it is ready.
fn waits(arguments: &[&str]) -> Running {
    Command::new(fixture("waits")).args(arguments).start().ready()
}
