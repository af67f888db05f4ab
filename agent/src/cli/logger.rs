//! The one logger behind every diagnostic.

use std::io::Write;

use log::{Level, LevelFilter};
use tripline_stream::output::gaps::CAVEAT;

#[derive(clap::Args)]
pub struct Verbosity {
    /// Say more; -vv adds every perf_event_attr
    #[arg(short, long, action = clap::ArgAction::Count, global = true, display_order = 900)]
    pub verbose: u8,
    /// Print only errors, and what an export lacks
    #[arg(short, long, global = true, conflicts_with = "verbose", display_order = 900)]
    pub quiet: bool,
}

/// The journal takes a line's syslog priority from its start. Children inherit the variable, so it
/// names the stream that it is about.
fn is_stderr_the_journal() -> bool {
    let stream = || {
        rustix::fs::fstat(std::io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino))
    };
    std::env::var("JOURNAL_STREAM").is_ok_and(|named| stream() == Ok(named))
}

/// `info` is a notice that users see by default, `debug` is `-v` and `trace` is `-vv`.
pub fn init(verbosity: &Verbosity) {
    let level = match verbosity.verbose {
        0 if verbosity.quiet => LevelFilter::Error,
        0 => LevelFilter::Info,
        1 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    };
    let to_journal = is_stderr_the_journal();
    env_logger::Builder::new()
        .filter_module("tripline", level)
        .filter_module(CAVEAT, LevelFilter::Warn)
        .format(move |out, record| {
            let message = printable(record.args());
            match record.level() {
                level if to_journal => {
                    // These are syslog's priorities for error, warn, info, debug and trace.
                    let priority = [3, 4, 6, 7, 7][level as usize - 1];
                    message.lines().try_for_each(|line| writeln!(out, "<{priority}>{line}"))
                }
                Level::Error => writeln!(out, "error: {message}"),
                Level::Warn => writeln!(out, "warning: {message}"),
                _ if record.target().starts_with("tripline_ebpf") => {
                    writeln!(out, "ebpf: {message}")
                }
                _ => writeln!(out, "{message}"),
            }
        })
        .init();
}

/// Replaces control characters, since a message can quote a name from a recording or from a traced
/// program's file.
fn printable(message: impl ToString) -> String {
    message
        .to_string()
        .replace(|symbol: char| symbol.is_control() && !"\n\t".contains(symbol), "\u{fffd}")
}
