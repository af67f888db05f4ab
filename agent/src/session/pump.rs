//! The two tasks of a running capture: one collects and merges, the other feeds the sink.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, oneshot};
use tripline_stream::loss::tally::Tally;
use tripline_stream::loss::{EventCounts, Summary};
use tripline_stream::merge::{Flush, Merger};
use tripline_stream::model::stream::{Block, Sink};

use super::Gauges;
use crate::capture::{Collector, Stopper};
use crate::enrich::reread;
use crate::sys::task::spawn_urgent;

/// Blocks between the threads. When these are full, the rings fill, and then programs count losses.
pub const BACKLOG: usize = 16;
/// Stacks make long records, and their thread pauses for each file whose symbols it loads.
pub const BACKLOG_WITH_STACKS: usize = 256;
/// A round that delivers this much is part of a flood, where fewer and larger rounds cost less.
const FLOOD_BYTES: usize = 32 << 10;
const FLOOD_PACE: Duration = Duration::from_millis(4);
/// How long a stop waits for a writer that is still inside a program.
const LONGEST_STALL: Duration = Duration::from_secs(5);

enum Message {
    Block(Block),
    /// The kernel's side of the books, and when the gate was closed.
    End(Vec<EventCounts>, u64),
}

/// The merger's end of the channel. The sink waits for `arrived`, which takes no thread.
struct Outlet {
    sender: SyncSender<Message>,
    arrived: Arc<Notify>,
}

impl Outlet {
    /// A sink that has failed stops the capture, so there is no need to notice here.
    fn send(&self, message: Message) {
        let _ = self.sender.send(message);
        self.arrived.notify_one();
    }
}

pub struct PollIntervals {
    pub pace: Duration,
    pub heartbeat: Duration,
    pub backlog: usize,
    pub gauges: Arc<Gauges>,
}

pub struct Stream {
    pub stopper: Stopper,
    /// Rises with each block that the sink takes.
    pub progress: Arc<AtomicU64>,
    /// The summary that the sink was given, or why the sink failed.
    pub finished: oneshot::Receiver<io::Result<Summary>>,
}

impl Stream {
    pub fn start(
        collector: Collector,
        merger: Merger,
        intervals: PollIntervals,
        mut sink: Box<dyn Sink>,
    ) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(intervals.backlog);
        let (finish, finished) = oneshot::channel();
        let stream =
            Self { stopper: collector.stopper.clone(), progress: Arc::default(), finished };
        let (stopper, progress) = (stream.stopper.clone(), stream.progress.clone());
        let (events, gauges) = (collector.counts().len(), intervals.gauges.clone());
        let arrived = Arc::new(Notify::new());
        let out = Outlet { sender, arrived: arrived.clone() };
        spawn_urgent("tripline-merge", merge(collector, merger, intervals, out))?;
        spawn_urgent("tripline-sink", async move {
            let tally = Tally::new(events);
            let result = feed(&mut *sink, tally, receiver, &arrived, &progress, &gauges).await;
            stopper.stop();
            drop(sink);
            let _ = finish.send(result);
        })?;
        Ok(stream)
    }
}

async fn merge(
    mut collector: Collector,
    mut merger: Merger,
    intervals: PollIntervals,
    out: Outlet,
) {
    let PollIntervals { pace, heartbeat, gauges, .. } = intervals;
    let pulse = &gauges.pulse;
    let flush = |merger: &mut Merger, collector: &mut Collector, kind| {
        let (wall_offset, mut bytes) = (collector.clock.wall_offset(), 0);
        merger.flush(kind, |records| {
            bytes += records.len();
            out.send(Message::Block(Block { records, wall_offset, frames: Vec::new() }));
        });
        bytes
    };
    let mut stalled_since = None;
    loop {
        merger.set_debug(pulse.debug.load(Relaxed));
        let stopping = collector.stopper.is_stopped();
        let round =
            collector.round(merger.is_full(), &mut |cpu, records| merger.push(cpu, records));
        if stopping && !round.active && !round.behind {
            break;
        }
        let (watermark, held_by) = (round.watermark, round.held_by);
        let flushed = flush(&mut merger, &mut collector, Flush::Round { watermark, held_by });
        if round.stuck && merger.is_full() {
            flush(&mut merger, &mut collector, Flush::Half);
        }
        pulse.advances.fetch_add((!round.stuck).into(), Relaxed);
        pulse.lag.store(collector.clock.now().saturating_sub(watermark), Relaxed);
        pulse.held_bytes.store(merger.held_bytes() as u64, Relaxed);
        if collector.is_outdated() {
            pulse.outdated.notify_one();
        }
        if !round.stuck || !stopping {
            stalled_since = None;
        } else if stalled_since.get_or_insert_with(Instant::now).elapsed() > LONGEST_STALL {
            log::warn!("CPU {held_by} never left a program, so its last records are missing");
            break;
        }
        if round.behind || stopping && !round.stuck {
            continue;
        }
        if round.active || merger.held_bytes() > 0 || !collector.sleep(heartbeat).await {
            let pace = if flushed < FLOOD_BYTES { pace } else { pace.max(FLOOD_PACE) };
            collector.pause(if stopping { Duration::from_millis(1) } else { pace });
        }
    }
    flush(&mut merger, &mut collector, Flush::Final);
    match gauges.held_starts() {
        Ok(records) if records.is_empty() => {}
        Ok(records) => {
            let (records, wall_offset) = (records.into(), collector.clock.wall_offset());
            out.send(Message::Block(Block { records, wall_offset, frames: Vec::new() }));
        }
        Err(error) => log::error!("cannot read the spans that are still open: {error}"),
    }
    out.send(Message::End(collector.counts(), collector.stopper.closed_at()));
}

async fn feed(
    sink: &mut dyn Sink,
    mut tally: Tally,
    mut messages: Receiver<Message>,
    arrived: &Notify,
    progress: &AtomicU64,
    gauges: &Gauges,
) -> io::Result<Summary> {
    loop {
        let block = match next(sink, &mut messages, arrived).await? {
            Message::Block(block) => block,
            Message::End(mut events, ended) => {
                let mut summary = tally.summary();
                for (counts, counted) in events.iter_mut().zip(&summary.events) {
                    counts.emitted = counted.emitted;
                }
                (summary.events, summary.ended) = (events, Some(ended));
                summary.kernel_spans = gauges.kernel_spans();
                sink.finish(&summary)?;
                gauges.shed.settle(&mut summary);
                return Ok(summary);
            }
        };
        block.records().for_each(|record| tally.pass(&record));
        sink.write(&block)?;
        progress.fetch_add(1, Relaxed);
    }
}

/// Flushes before it waits, and once more when any stage that holds blocks back has given up.
async fn next(
    sink: &mut dyn Sink,
    messages: &mut Receiver<Message>,
    arrived: &Notify,
) -> io::Result<Message> {
    if let Ok(message) = messages.try_recv() {
        return Ok(message);
    }
    sink.flush()?;
    if let Ok(message) = messages.recv_timeout(reread::LONGEST_WAIT) {
        return Ok(message);
    }
    sink.flush()?;
    loop {
        match messages.try_recv() {
            Err(TryRecvError::Empty) => arrived.notified().await,
            received => return received.map_err(io::Error::other),
        }
    }
}
