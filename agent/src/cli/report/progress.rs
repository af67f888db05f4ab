//! A line on the terminal that says how far a long report has come.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use tripline_stream::recording::Input;

const INTERVAL: Duration = Duration::from_millis(250);
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct ProgressLine {
    /// When to draw it next, or `None` if it is not shown.
    due: Option<Instant>,
    is_drawn: bool,
}

impl ProgressLine {
    /// Events that scroll by show progress by themselves, and the line would tear them.
    pub fn new(events_are_on_screen: bool) -> Self {
        let is_shown = !events_are_on_screen
            && io::stderr().is_terminal()
            && log::max_level() == log::LevelFilter::Info;
        Self { due: is_shown.then(|| Instant::now() + INTERVAL), is_drawn: false }
    }

    pub fn update(&mut self, input: &Input) {
        if self.due.is_none_or(|due| Instant::now() < due) {
            return;
        }
        let megabytes = input.position() as f64 / 1e6;
        let line = match input.size() {
            Some(size) => {
                format!("{}% of {:.1} MB", 100 * input.position() / size.max(1), size as f64 / 1e6)
            }
            None => format!("{megabytes:.1} MB"),
        };
        // A terminal that has gone is no reason to stop.
        let _ = write!(io::stderr(), "{CLEAR_LINE}read {line}");
        (self.due, self.is_drawn) = (Some(Instant::now() + INTERVAL), true);
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.is_drawn {
            let _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
    }
}
