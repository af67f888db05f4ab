//! Runs the capture of `trace` or `record` to its end.

use std::io::{ErrorKind, IsTerminal};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use log::Level;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::capture::Stopper;
use crate::launch::{Child, Inherited};
use crate::model::books::{Cause, Summary};
use crate::model::catalog::Catalog;
use crate::model::stream::Sink;
use crate::options::CaptureArgs;
use crate::session::ending::{self, Signals, Targets, end_command, or_never, process_ended};
use crate::session::{Session, Stream};

/// After a signal, how long an output may take nothing before it is given up.
const BLOCKED_OUTPUT: Duration = Duration::from_secs(5);

/// What a command needs of the capture that feeds its sink.
pub struct Delivery {
    /// The launched command must then write to standard error.
    pub takes_stdout: bool,
    pub pace: Duration,
}

/// `make_sink` is called once everything is armed, before any command's own code has run.
pub fn run(
    args: &CaptureArgs,
    inherited: &Inherited,
    delivery: Delivery,
    make_sink: impl FnOnce(&Catalog, Stopper) -> Result<Box<dyn Sink>>,
) -> Result<ExitCode> {
    let mut child = args.scope.hold(inherited, delivery.takes_stdout)?;
    let request = args.request(child.as_ref(), delivery.pace)?;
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
            () = or_never(child.as_ref().map(process_ended)) => {}
            () = or_never(args.scope.duration.map(sleep)) => {}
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
        drop(capture);

        released?;
        let status = match &mut child {
            Some(child) => end_command(child, signal, &mut signals).await?,
            None => 0,
        };
        match finished {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                return Ok(ExitCode::SUCCESS);
            }
            finished => judge(args, &finished.context("cannot write the output")?)?,
        }
        Ok(status.into())
    })
}

fn judge(args: &CaptureArgs, summary: &Summary) -> Result<()> {
    let lost: u64 = summary.events.iter().map(|books| books.total_lost()).sum();
    let shed: u64 = summary.events.iter().filter_map(|it| it.lost.get(&Cause::RateLimit)).sum();
    if args.fail_on_loss && summary.gaps > 0 {
        bail!("the stream has {} gaps, with {lost} hits known to be lost", summary.gaps);
    }
    if shed > 0 {
        log::info!("--rate-limit left out {shed} hits");
    }
    let lost = lost - shed;
    if lost > 0 {
        log::warn!("lost {lost} hits; the stream marks where. A larger -m or a --filter may help");
    }
    Ok(())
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
