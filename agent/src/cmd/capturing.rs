//! What `trace` and `record` share: their options, and running a capture to its end.

use std::io::{ErrorKind, IsTerminal};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use globset::{Glob, GlobSet};
use log::Level;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::exit::Usage;
use super::options::{EventArgs, ScopeArgs};
use super::values;
use crate::capture::Stopper;
use crate::launch::{Child, Inherited};
use crate::model::books::{Cause, Summary};
use crate::model::catalog::Catalog;
use crate::model::plan::Detail;
use crate::model::scope::Scope;
use crate::model::spec::{CallGraph, Rate, Selection};
use crate::model::stream::Sink;
use crate::session::ending::{self, Signals, Targets};
use crate::session::{self, Request, Session, Stream};
use crate::spec;
use crate::sys::readiness::readable;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// After a signal, how long an output may take nothing before it is given up.
const BLOCKED_OUTPUT: Duration = Duration::from_secs(5);
/// A terminal's Ctrl-C has reached the command too. A second could cut its clean-up short.
const INTERRUPT_GRACE: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, clap::Args)]
#[command(about = None)]
pub struct CaptureArgs {
    #[command(flatten)]
    pub events: EventArgs,
    /// Keep the system calls on these absolute paths; without -e, trace all that take a path
    #[arg(long, value_name = "GLOB", value_parser = values::path_glob)]
    pub path: Vec<Glob>,
    /// Add these to every event
    #[arg(long, value_name = "DETAIL", value_delimiter = ',')]
    pub with: Vec<Detail>,
    /// Add a stack to every event, by frame pointers
    #[arg(short = 'g')]
    pub stacks: bool,
    /// Add stacks; dwarf copies the stack and unwinds it, for code without frame pointers
    #[arg(long, value_name = "fp|dwarf", value_parser = |it: &str| it.parse::<CallGraph>().map_err(|_| "expected fp or dwarf"))]
    pub call_graph: Option<CallGraph>,
    /// Sample cpu-clock, cycles and the like this many times a second [default: 4000]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..))]
    pub freq: Option<u64>,
    /// Or sample once in this many occurrences
    #[arg(short, long, value_name = "PERIOD", conflicts_with = "freq", value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    pub count: Option<u64>,
    /// Keep at most this many hits of each event a second, and count the rest as lost; 0 for all
    #[arg(long, value_name = "HITS", value_parser = clap::value_parser!(u32).range(..=10_000_000))]
    pub rate_limit: Option<u32>,
    /// Exit with a failure if the stream has any gap
    #[arg(long)]
    pub fail_on_loss: bool,
    #[command(flatten)]
    pub scope: ScopeArgs,
    /// This systemd unit, across its restarts: nginx.service
    #[arg(long, value_name = "NAME", value_parser = values::unit, group = "tasks", help_heading = "Scope")]
    pub unit: Option<String>,
    /// Each CPU's ring: 64K, 8M, or a number of pages [default: 8M, less with over 8 CPUs]
    #[arg(short = 'm', long = "mmap-pages", value_name = "SIZE", value_parser = values::ring_size, help_heading = "Buffers")]
    pub ring_size: Option<u64>,
    /// The most that the merger holds while a CPU keeps it waiting [default: 32M]
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = "Buffers")]
    pub queue_size: Option<u64>,
    /// Print the merger's flushes; level 2 adds each event
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_value_t = 0, default_missing_value = "1", hide_default_value = true, help_heading = "Buffers")]
    pub queue_debug: u8,
}

/// What a command needs of the capture that feeds its sink.
pub struct Delivery {
    /// The launched command must then write to standard error.
    pub takes_stdout: bool,
    pub pace: Duration,
}

impl CaptureArgs {
    /// Those of `-e`, or those that `--path` implies.
    pub fn selections(&self) -> Result<Vec<Selection>> {
        let mut selections = self.events.selections.clone();
        if selections.is_empty() && !self.path.is_empty() {
            let events = spec::parse("syscalls:sys_enter_*")?;
            selections.push(Selection { events, ..Selection::default() });
        }
        Ok(selections)
    }

    pub fn scope(&self, child: Option<&Child>) -> Scope {
        match &self.unit {
            None => self.scope.scope(child),
            unit => Scope { unit: unit.clone(), is_default: false, ..self.scope.scope(None) },
        }
    }

    pub fn request(&self, child: Option<&Child>, pace: Duration) -> Result<Request> {
        let selections = self.selections()?;
        if selections.is_empty() {
            bail!(Usage("name some events with -e; `tripline list` shows this host's".into()));
        }
        Ok(Request {
            selections,
            global_filters: self.events.global_filters.clone(),
            scope: self.scope(child),
            details: self.with.clone(),
            call_graph: self.call_graph.unwrap_or(if self.stacks {
                CallGraph::FramePointers
            } else {
                CallGraph::Off
            }),
            rate: self.freq.map(Rate::Frequency).or(self.count.map(Rate::Period)),
            paths: GlobSet::new(&self.path)?,
            ring_size: self.ring_size.map(|size| size as usize),
            queue_size: self.queue_size.unwrap_or(session::DEFAULT_QUEUE_SIZE).max(1) as usize,
            queue_debug: self.queue_debug,
            pace,
            heartbeat: HEARTBEAT,
            rate_limit: self.rate_limit,
            metrics: None,
        })
    }

    /// `make_sink` is called once everything is armed, before any command's own code has run.
    pub fn run(
        &self,
        inherited: &Inherited,
        delivery: Delivery,
        make_sink: impl FnOnce(&Catalog, Stopper) -> Result<Box<dyn Sink>>,
    ) -> Result<ExitCode> {
        let mut child = self.scope.hold(inherited, delivery.takes_stdout)?;
        let request = self.request(child.as_ref(), delivery.pace)?;
        let targets = Targets::find(&request.scope.tasks)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let mut session = Session::arm(request)?;
            let at_entry = child.as_mut().map_or(Ok(None), |it| session.run_to_entry(it))?;
            let mut signals = Signals::catch()?;
            let mut kernel_log = session.capture.kernel_log();
            let sink = make_sink(&session.catalog, session.collector.stopper.clone())?;
            let (mut stream, capture) = session.stream(sink)?;
            // At a terminal, silence could be a slow start as well as a lack of events.
            let is_awaited = child.is_none() && std::io::stderr().is_terminal();
            log::log!(if is_awaited { Level::Info } else { Level::Debug }, "armed; Ctrl-C stops");
            at_entry.into_iter().for_each(|it| it.resume());
            let released = child.as_mut().map_or(Ok(()), Child::release);

            let (mut signal, mut finished) = (None, None);
            tokio::select! {
                biased;
                result = &mut stream.finished => finished = Some(result?),
                () = or_never(child.as_ref().map(readable)) => {}
                () = or_never(self.scope.duration.map(sleep)) => {}
                () = targets.ended() => {}
                received = signals.next() => signal = Some(received),
                _ = ending::relay(&mut kernel_log) => {}
            }
            stream.stopper.stop();
            let finished = match finished {
                Some(finished) => finished,
                None => drain(&mut stream, &mut signals, &mut signal).await,
            };
            kernel_log.iter_mut().for_each(|log| log.flush());
            capture.detach_in_background();

            released?;
            let status = match &mut child {
                Some(child) => end_command(child, signal, &mut signals).await?,
                None => 0,
            };
            match finished {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    return Ok(ExitCode::SUCCESS);
                }
                finished => self.judge(&finished.context("cannot write the output")?)?,
            }
            Ok(status.into())
        })
    }

    fn judge(&self, summary: &Summary) -> Result<()> {
        let lost: u64 = summary.events.iter().map(|books| books.total_lost()).sum();
        let shed: u64 = summary.events.iter().filter_map(|it| it.lost.get(&Cause::RateLimit)).sum();
        if self.fail_on_loss && summary.gaps > 0 {
            bail!("the stream has {} gaps, with {lost} hits known to be lost", summary.gaps);
        }
        if shed > 0 {
            log::info!("--rate-limit left out {shed} hits");
        }
        let lost = lost - shed;
        if lost > 0 {
            log::warn!(
                "lost {lost} hits; the stream marks where. A larger -m or a --filter may help"
            );
        }
        Ok(())
    }
}

pub async fn or_never(future: Option<impl Future<Output = ()>>) {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

/// Waits for the sink to take the rest. After a signal it waits only while the sink makes
/// progress, and not past another signal.
async fn drain(
    stream: &mut Stream,
    signals: &mut Signals,
    signal: &mut Option<Signal>,
) -> std::io::Result<Summary> {
    loop {
        let progress = stream.progress.load(Relaxed);
        let gives_up = tokio::select! {
            finished = &mut stream.finished => return finished.map_err(std::io::Error::other)?,
            received = signals.next() => signal.replace(received).is_some(),
            () = or_never(signal.map(|_| sleep(BLOCKED_OUTPUT))) => stream.progress.load(Relaxed) == progress,
        };
        if gives_up {
            return Err(std::io::Error::other("stopped before it had taken everything"));
        }
    }
}

/// A command does not outlive its trace. Further signals are passed on to it.
pub(super) async fn end_command(
    child: &mut Child,
    signal: Option<Signal>,
    signals: &mut Signals,
) -> Result<u8> {
    if signal != Some(Signal::INT) || timeout(INTERRUPT_GRACE, readable(&*child)).await.is_err() {
        child.signal(signal.unwrap_or(Signal::TERM));
    }
    loop {
        tokio::select! {
            () = readable(&*child) => return Ok(child.wait()?.code()),
            received = signals.next() => child.signal(received),
        }
    }
}
