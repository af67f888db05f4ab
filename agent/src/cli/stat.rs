//! `tripline stat`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use super::capturing::Waiting;
use super::exit;
use super::output::AnswerFormat;
use super::output_file::{CANNOT_WRITE, OutputContent, OutputFile};
use crate::host::process::launch::Inherited;
use crate::options::{EventArgs, ScopeArgs, values};
use crate::stat;
use crate::stat::print::CountFormat;
use crate::stat::run::{CountOutput, StatOptions};

const EXAMPLES: &str = "\
Examples:
  tripline stat -- make                             the default events
  tripline stat -r 10 -e '{cycles,instructions}' -- ./app
  tripline stat -a -A -I 1s -e sched:sched_switch   each CPU, every second
  tripline stat -p 4211 -d 10s -e mem:counter:w     writes to a variable
  tripline stat -e syscalls:sys_exit_openat --filter 'ret < 0' --format json -- ./app";

/// Count events
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    events: EventArgs,
    /// Run the command this many times, and show the mean and its standard error
    #[arg(short, long, value_name = "N", default_value_t = 1, requires = "command", value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// Print the counts of each interval: 1s; a bare number is milliseconds
    #[arg(short = 'I', long, value_name = "DURATION", conflicts_with = "repeat", value_parser = interval)]
    interval: Option<Duration>,
    /// Show each CPU's count apart
    #[arg(short = 'A', long)]
    no_aggr: bool,
    /// What to write
    #[arg(long, value_enum, default_value_t)]
    format: AnswerFormat,
    /// Write perf's columns with this between them
    #[arg(short = 'x', long, value_name = "SEP", conflicts_with = "format", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    field_separator: Option<String>,
    /// Write to FILE rather than to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    waiting: Waiting,
}

fn interval(text: &str) -> Result<Duration, String> {
    let bare = text.trim().parse::<u32>().map(|number| Duration::from_millis(number.into()));
    let interval = bare.or_else(|_| values::duration(text))?;
    (interval >= Duration::from_millis(1))
        .then_some(interval)
        .ok_or("the shortest interval is 1ms".into())
}

pub fn run(args: Args, inherited: &Inherited) -> Result<ExitCode> {
    let format = match (&args.field_separator, args.format) {
        (Some(separator), _) => CountFormat::Separated(separator.replace("\\t", "\t")),
        (None, AnswerFormat::Json) => CountFormat::Json,
        (None, AnswerFormat::Text) => CountFormat::Table,
    };
    let file = args.output.as_deref().filter(|path| path.as_os_str() != "-");
    let open_output = || OutputFile::open(file, OutputContent::Report, &args.scope.command);
    let options = StatOptions {
        events: args.events,
        scope: args.scope.clone(),
        repeat: args.repeat,
        interval: args.interval,
        by_cpu: args.no_aggr,
        no_wait: args.waiting.no_wait,
        takes_stdout: file.is_none() && format != CountFormat::Table,
        format,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(stat::run::run(options, inherited, open_output))
}

impl CountOutput for OutputFile {
    fn create(&mut self) -> Result<()> {
        self.writer().map(drop)
    }

    fn begin(&mut self) -> Result<()> {
        OutputFile::begin(self).context(CANNOT_WRITE)
    }

    fn print(&mut self, text: &str) -> Result<()> {
        self.writer()?.write_all(text.as_bytes()).context(CANNOT_WRITE)
    }

    fn fail(&self, error: anyhow::Error) -> Result<()> {
        exit::report(error)
    }
}
