//! `tripline stat`

mod run;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::thread::CapabilitySet;

use super::capturing::Waiting;
use super::output::AnswerFormat;
use crate::host::launch::Inherited;
use crate::host::policy::Policy;
use crate::options::{EventArgs, ScopeArgs, Usage, values};
use crate::spec;
use crate::spec::event::Selection;
use crate::stat::print::Style;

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

impl Args {
    fn style(&self) -> Style {
        match (&self.field_separator, self.format) {
            (Some(separator), _) => Style::Separated(separator.replace("\\t", "\t")),
            (None, AnswerFormat::Json) => Style::Json,
            (None, AnswerFormat::Text) => Style::Table,
        }
    }

    fn file(&self) -> Option<&std::path::Path> {
        self.output.as_deref().filter(|path| path.as_os_str() != "-")
    }
}

pub fn run(mut args: Args, inherited: &Inherited) -> Result<ExitCode> {
    let scope = &args.scope;
    let is_per_cpu =
        scope.scope(None).is_per_cpu() && !(scope.launches() && scope.scope(None).is_default);
    ensure!(
        is_per_cpu || !args.no_aggr,
        Usage("-A shows each CPU's count, so it needs -a, -C or --cgroup".into())
    );
    let has_default_events = args.events.selections.is_empty();
    if has_default_events {
        args.events.selections.push(default_events(is_per_cpu)?);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run::all(&args, has_default_events, inherited))
}

fn default_events(is_per_cpu: bool) -> Result<Selection> {
    let clock = if is_per_cpu { "cpu-clock" } else { "task-clock" };
    let others = "page-faults,cycles,instructions,branches,branch-misses,stalled-cycles-frontend,stalled-cycles-backend";
    let policy = Policy::read();
    let list = if is_per_cpu || policy.paranoid != Some(2) || policy.grants(CapabilitySet::PERFMON)
    {
        format!("{clock},context-switches,cpu-migrations,{others}")
    } else {
        // Switches and migrations happen in the kernel, so in user mode they would count 0.
        log::info!("counting user mode only: kernel mode needs CAP_PERFMON");
        format!("{clock}:u,{}:u", others.replace(',', ":u,"))
    };
    Ok(Selection { events: spec::parse(&list)?, ..Default::default() })
}
