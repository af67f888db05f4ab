//! Runs the capture of `trace` or `record` to its end.

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use tokio::time::sleep;
use tripline_stream::loss::{Cause, Summary};
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Sink;

use super::exit;
use super::output_file::{CANNOT_WRITE, OutputFile};
use crate::capture::{KernelLog, Stopper};
use crate::host::cgroup::unit;
use crate::host::process::launch::{Child, Inherited};
use crate::options::CaptureArgs;
use crate::session::{Session, Stream, orphans};
use crate::sys::readiness::{or_never, readable};
use crate::workload::ending;
use crate::workload::ending::Ending;
use crate::workload::entry::StoppedCommand;
use crate::workload::signals::Signals;
use crate::workload::targets::Targets;

/// After a signal, how long an output may take nothing before it is given up.
const BLOCKED_OUTPUT: Duration = Duration::from_secs(5);

/// The option of the commands that run in the foreground, which the service does not have.
#[derive(Clone, Copy, clap::Args)]
#[command(about = None)]
pub struct Waiting {
    /// End with the command or the processes of -p, even if children of theirs still run
    #[arg(long, help_heading = "Scope")]
    pub no_wait: bool,
}

/// What a command needs of the capture that feeds its sink.
pub struct Delivery {
    /// The launched command must then write to standard error.
    pub takes_stdout: bool,
    /// A signal that the sink listens for.
    pub takes_signal: Option<Signal>,
    pub pace: Duration,
    pub waiting: Waiting,
}

/// A sink, and the output that it writes to unless it makes its own.
pub type SinkAndOutput = (Box<dyn Sink>, Option<OutputFile>);

/// `make_sink` is called once everything is armed, before any command's own code has run.
pub fn run(
    args: &CaptureArgs,
    inherited: &Inherited,
    delivery: Delivery,
    make_sink: impl FnOnce(&Catalog, Stopper) -> Result<SinkAndOutput>,
) -> Result<ExitCode> {
    let targets = Targets::named(&args.scope.pid, &args.scope.tid)?;
    let mut child = args.scope.hold(inherited, delivery.takes_stdout)?;
    let mut request = args.request(child.as_ref(), delivery.pace)?;
    unit::resolve(&mut request.scope)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut session = Session::arm(request)?;
        let at_entry = child.as_mut().map_or(Ok(None), |child| session.run_to_entry(child))?;
        let signals = Signals::catch(delivery.takes_signal)?;
        let mut kernel_log = session.capture.kernel_log();
        let (sink, mut output) = make_sink(&session.catalog, session.collector.stopper.clone())?;
        // An old file is given up only once the command has started.
        let early =
            output.take_if(|file| child.is_none() || file.is_stream()).map(|mut file| file.begin());
        let (mut stream, mut capture) = session.stream(sink)?;
        if let Some(absence) = args.unit.as_deref().and_then(unit::absence) {
            log::warn!("{absence}");
        }
        if child.is_none() {
            // Silence could be a slow start as well as a lack of events.
            ending::notify("armed; Ctrl-C stops");
        }
        at_entry.into_iter().for_each(StoppedCommand::resume);
        child.as_mut().map_or(Ok(()), Child::release)?;
        let mut ending = Ending::new(&signals, child.as_mut(), targets, args.scope.duration);

        let begun = early.or(output.map(|mut file| file.begin()));
        let mut finished = begun.and_then(Result::err).map(Err);
        let orphans = || match delivery.waiting.no_wait {
            true => Ok(Vec::new()),
            false => orphans::find(&mut capture),
        };
        tokio::select! {
            biased;
            () = async {}, if finished.is_some() => {}
            result = &mut stream.finished => finished = Some(result?),
            () = ending.reached(orphans) => {}
            _ = relay(&mut kernel_log) => {}
        }
        stream.stopper.stop();
        let finished = match finished {
            Some(finished) => finished,
            None => drain(&mut stream, &mut ending).await,
        };
        kernel_log.iter_mut().for_each(|log| log.flush());
        drop(capture);

        let summary = finished.context(CANNOT_WRITE).map(Some);
        let summary = summary.or_else(|error| exit::report(error).map(|()| None));
        let exit = ending.finish().await?;
        summary?.iter().try_for_each(|summary| report_loss(args, summary))?;
        Ok(exit.map_or(0, |it| it.code()).into())
    })
}

fn report_loss(args: &CaptureArgs, summary: &Summary) -> Result<()> {
    let lost: u64 = summary.events.iter().map(|counts| counts.total_lost()).sum();
    let lost_to =
        |cause| -> u64 { summary.events.iter().filter_map(|counts| counts.lost.get(&cause)).sum() };
    let shed = lost_to(Cause::RateLimit);
    if args.fail_on_loss && summary.gaps > 0 {
        bail!("the stream has {} gaps, with {lost} hits known to be lost", summary.gaps);
    }
    if shed > 0 {
        log::info!("--rate-limit left out {shed} hits");
    }
    let lost = lost - shed;
    if lost > 0 {
        let advice = if lost_to(Cause::RingFull) > 0 {
            ". A larger -m or a --filter may help"
        } else {
            " and why"
        };
        log::warn!("lost {lost} hits; the stream marks where{advice}");
    }
    Ok(())
}

/// Waits for the sink to take the rest. After a signal it waits only while the sink makes
/// progress, and not past another signal.
async fn drain(stream: &mut Stream, ending: &mut Ending<'_>) -> std::io::Result<Summary> {
    loop {
        let progress = stream.progress.load(Relaxed);
        let timeout = ending.was_signalled().then(|| sleep(BLOCKED_OUTPUT));
        let gives_up = tokio::select! {
            finished = &mut stream.finished => return finished.map_err(std::io::Error::other)?,
            is_second = ending.signalled_again() => is_second,
            () = or_never(timeout) => stream.progress.load(Relaxed) == progress,
        };
        if gives_up {
            return Err(std::io::Error::other("stopped before it had taken everything"));
        }
    }
}

/// Passes the programs' diagnostics to the logger for as long as it is polled.
async fn relay(log: &mut Option<KernelLog>) -> std::convert::Infallible {
    while let Some(log) = log {
        readable(&*log).await;
        log.flush();
    }
    std::future::pending().await
}
