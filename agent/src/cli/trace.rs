//! `tripline trace`: events live, in time order.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::capturing;
use super::capturing::{Delivery, Waiting};
use super::output::OutputArgs;
use crate::host::process::launch::Inherited;
use crate::options::CaptureArgs;

const PACE: Duration = Duration::from_millis(1);

const EXAMPLES: &str = "\
Examples:
  tripline trace -e sched:sched_switch -e 'syscalls:sys_enter_open*' -- ./app
  tripline trace -p 4211 -e mem:config.limit:w --filter 'new < 0' -g
  tripline trace --path '/srv/data/*' --with uid,exe,parents
  tripline trace -p 4211 --span 'syscalls:*' --min 10ms
  tripline trace --cgroup /system.slice/nginx.service -e 'tcp:*' --format json -d 10s";

/// Stream events live, in time order
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub capture: CaptureArgs,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(mut args: Args, inherited: &Inherited) -> Result<ExitCode> {
    args.output.analysis.add_span_events(&mut args.capture.events)?;
    let mut output = args.output.open(&args.capture.scope.command)?;
    let takes_stdout = args.output.takes_stdout();
    let delivery = Delivery { takes_stdout, takes_signal: None, pace: PACE, waiting: args.waiting };
    capturing::run(&args.capture, inherited, delivery, |catalog, _| {
        Ok((args.output.sink(catalog, &mut output)?, Some(output)))
    })
}
