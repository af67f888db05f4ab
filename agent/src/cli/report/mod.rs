//! `tripline report`: replays a recording or a `perf.data` file.

mod progress;
mod range;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use tripline_stream::loss::{EventCounts, Summary};
use tripline_stream::merge::Merger;
use tripline_stream::output::OutputFormat;
use tripline_stream::recording::{Input, Reader, Replay};
use tripline_stream::select::{Criteria, EventChoice, Selector};
use tripline_stream::{perf_format, recording};

use self::progress::ProgressLine;
use self::range::{StreamStart, TimeRange};
use super::output::OutputArgs;
use super::output_file::CANNOT_WRITE;
use crate::host::cpus;
use crate::options::{CpuList, EventArgs, Usage, values};
use crate::plan::selection::selects;
use crate::session::import::Import;

const EXAMPLES: &str = "\
Examples:
  tripline report app.tl
  tripline report app.tl -e syscalls:sys_exit_openat --filter 'ret < 0' --time +2s,+3s
  tripline report app.tl --span 'syscalls:*' --format summary
  tripline report app.tl --format flamegraph -o app.svg
  perf record -g -o - -- ./app | tripline report - --format folded";

/// Replay, filter, summarise or export a recording or a perf.data file
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What tripline record or perf record wrote; - for standard input
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    #[command(flatten)]
    events: EventArgs,
    /// Only events of these processes
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only events of these threads
    #[arg(short, long, value_name = "TID", value_delimiter = ',')]
    tid: Vec<u32>,
    /// Only events on these CPUs: 0,2-3
    #[arg(short = 'C', long = "cpu", value_name = "CPUS", value_parser = cpus::parse_list)]
    cpus: Option<CpuList>,
    /// Only this time; leave either end out. Seconds as printed (489.8,490), after the first event
    /// (+2s,+3s), or dates (2027-01-02T06:51:07Z,)
    #[arg(long, value_name = "START,STOP")]
    time: Option<TimeRange>,
    /// Exit with status 1 if the stream has any gap
    #[arg(long)]
    fail_on_loss: bool,
    /// The most memory for sorting a perf.data file
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = values::size)]
    queue_size: u64,
    /// Print what the merger does with a perf.data file; level 2 adds each event
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "1", value_parser = clap::value_parser!(u8).range(..=2))]
    queue_debug: Option<u8>,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let name = if args.file == Path::new("-") { Path::new("standard input") } else { &args.file };
    let cannot_read = || format!("cannot read {}", name.display());
    let mut replay = open(&args).with_context(cannot_read)?;
    let mut selector = Selector::new(criteria(&args), replay.catalog().clone())
        .map_err(|error| Usage(error.to_string()))?;
    let summary = match play(&args, &mut *replay, &mut selector) {
        Ok(summary) => summary,
        Err(error) if error.is::<recording::Error>() => return Err(error.context(cannot_read())),
        Err(error) => match error.downcast_ref::<io::Error>() {
            Some(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(ExitCode::SUCCESS);
            }
            _ => return Err(error),
        },
    };

    let lost = summary.events.iter().map(EventCounts::total_lost).fold(0, u64::saturating_add);
    let faults = replay.faults();
    faults.listed.iter().for_each(|fault| log::error!("{}: {fault}", name.display()));
    if faults.unlisted > 0 {
        log::error!("{}: {} more parts are damaged", name.display(), faults.unlisted);
    }
    if args.fail_on_loss && (summary.gaps > 0 || lost > 0) {
        bail!("the stream has gaps, and --fail-on-loss was given");
    }
    Ok(if faults.listed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn criteria(args: &Args) -> Criteria<'_> {
    let choices = args.events.selections.iter().flat_map(|selection| {
        selection.events.iter().map(|spec| EventChoice {
            label: spec.label(),
            matches: Box::new(move |event| selects(spec, event)),
            filters: &selection.filters,
        })
    });
    Criteria {
        events: choices.collect(),
        filters: &args.events.global_filters,
        spans: &args.output.analysis.span,
        pids: &args.pid,
        tids: &args.tid,
        cpus: args.cpus.as_deref(),
        // `play` sets the range when it knows the time of the first record.
        time: args.time.map(|_| 0..=u64::MAX),
    }
}

fn open(args: &Args) -> Result<Box<dyn Replay>> {
    let file = if args.file == Path::new("-") {
        File::from(io::stdin().as_fd().try_clone_to_owned()?)
    } else {
        File::open(&args.file)?
    };
    let read = file.metadata()?;
    let written = args.output.output.as_ref().and_then(|path| path.metadata().ok());
    if read.is_dir() {
        bail!("it is a directory");
    } else if written
        .is_some_and(|written| (written.dev(), written.ino()) == (read.dev(), read.ino()))
    {
        bail!(Usage("-o names the same file, and would destroy it".into()));
    }
    let mut input = Input::new(file)?;
    Ok(if input.peek(perf_format::MAGIC.len())? == perf_format::MAGIC {
        let merger = Merger::new(args.queue_size as usize, args.queue_debug.unwrap_or(0));
        Box::new(Import::open(input, merger)?)
    } else {
        Box::new(Reader::open(input)?)
    })
}

fn play(args: &Args, replay: &mut dyn Replay, selector: &mut Selector) -> Result<Summary> {
    let mut output = args.output.open(&[])?;
    let mut sink = args.output.sink(&selector.catalog, &mut output)?;
    let scrolls = matches!(args.output.format, OutputFormat::Text | OutputFormat::Json)
        && args.output.output.is_none()
        && io::stdout().is_terminal();
    let mut progress = ProgressLine::new(scrolls || args.queue_debug.is_some());
    let mut origin = None;
    if let Some(range) = args.time.unwrap_or_default().resolve(origin) {
        replay.skip_outside(range);
    }
    while let Some(block) = replay.next_block()? {
        if let (Some(time), None, Some(first)) = (args.time, origin, block.records().next()) {
            if time.needs_wall_clock() && block.wall_offset == 0 {
                bail!(Usage("the file has no dates, so give --time in seconds".into()));
            }
            origin = Some(StreamStart { ts: first.header.ts, wall_offset: block.wall_offset });
            let range = time.resolve(origin).expect("the origin is known");
            selector.set_time(range.clone());
            replay.skip_outside(range);
        }
        output.begin().context(CANNOT_WRITE)?;
        sink.write(&selector.apply(block)).context(CANNOT_WRITE)?;
        // The writer of a pipe may be a capture that is still going.
        if replay.input().size().is_none() {
            sink.flush().context(CANNOT_WRITE)?;
        }
        progress.update(replay.input());
    }
    drop(progress);
    let summary = selector.summary(replay.summary());
    output.begin().context(CANNOT_WRITE)?;
    sink.finish(&summary).context(CANNOT_WRITE)?;
    if args.time.is_some() && summary.events.iter().all(|counts| counts.hits == 0) {
        log::warn!("no event lies in that time range");
    } else if !(args.pid.is_empty() && args.tid.is_empty())
        && summary.events.iter().all(|counts| counts.emitted == 0)
    {
        log::warn!("no event is left: in a report, -p and -t leave out the tasks' children");
    }
    Ok(summary)
}
