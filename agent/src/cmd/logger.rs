//! The one logger behind every diagnostic.

use std::io::Write;

use log::{Level, LevelFilter};

#[derive(clap::Args)]
pub struct Verbosity {
    /// Say more; -vv adds every perf_event_attr
    #[arg(short, long, action = clap::ArgAction::Count, global = true, display_order = 900)]
    pub verbose: u8,
    /// Print only errors
    #[arg(short, long, global = true, conflicts_with = "verbose", display_order = 900)]
    pub quiet: bool,
}

/// `info` is a notice that users see by default, `debug` is `-v` and `trace` is `-vv`.
pub fn init(verbosity: &Verbosity) {
    let level = match verbosity.verbose {
        0 if verbosity.quiet => LevelFilter::Error,
        0 => LevelFilter::Info,
        1 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    };
    env_logger::Builder::new()
        .filter_module("tripline", level)
        .format(|out, record| match record.level() {
            Level::Error => writeln!(out, "error: {}", record.args()),
            Level::Warn => writeln!(out, "warning: {}", record.args()),
            _ if record.target().starts_with("tripline_ebpf") => {
                writeln!(out, "ebpf: {}", record.args())
            }
            _ => writeln!(out, "{}", record.args()),
        })
        .init();
}
