//! Sleeps of known lengths, one `clock_nanosleep` each.

use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    milliseconds: Vec<u64>,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    options.milliseconds.iter().copied().map(Duration::from_millis).for_each(std::thread::sleep);
    Ok(())
}
