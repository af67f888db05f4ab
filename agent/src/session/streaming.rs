//! The two tasks of a running capture: one collects and merges, the other feeds the sink.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, oneshot};
use tripline_stream::loss::{LossAccount, Summary};
use tripline_stream::merge::{Flush, Merger};
use tripline_stream::model::stream::{Block, Sink};

use super::LiveState;
use crate::capture::{Collector, Stopper};
use crate::enrich::reread;
use crate::sys::task::spawn_urgent;

/// How many blocks can wait between the two tasks.
pub const BACKLOG: usize = 16;
/// Stacks make long records, and their thread pauses for each file whose symbols it loads.
pub const BACKLOG_WITH_STACKS: usize = 256;
/// A round that delivers this much is part of a flood, where fewer and larger rounds cost less.
const FLOOD_BYTES: usize = 32 << 10;
const FLOOD_PACE: Duration = Duration::from_millis(4);
/// How long a stop waits for a writer that is still inside a program.
const LONGEST_STALL: Duration = Duration::from_secs(5);

enum SinkMessage {
    Block(Block),
    /// What [`Collector::skipped`] came to, and when the gate was closed.
    End(Vec<Option<u64>>, u64),
}

/// The merger's end of the channel. The sink waits for `arrived`, which takes no thread.
struct SinkSender {
    sender: SyncSender<SinkMessage>,
    arrived: Arc<Notify>,
}

impl SinkSender {
    /// This is where a slow sink applies backpressure: once the backlog is full this blocks, so no
    /// round runs, the rings fill, and the programs count each hit that they drop as `ring_full`.
    ///
    /// A sink that has failed stops the capture, so there is no need to notice that here.
    fn send(&self, message: SinkMessage) {
        let _ = self.sender.send(message);
        self.arrived.notify_one();
    }
}

pub struct PollIntervals {
    pub pace: Duration,
    pub heartbeat: Duration,
    pub backlog: usize,
    pub live: Arc<LiveState>,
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
        let live = intervals.live.clone();
        let arrived = Arc::new(Notify::new());
        let out = SinkSender { sender, arrived: arrived.clone() };
        spawn_urgent("tripline-merge", merge(collector, merger, intervals, out))?;
        spawn_urgent("tripline-sink", async move {
            let result = feed(&mut *sink, receiver, &arrived, &progress, &live).await;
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
    out: SinkSender,
) {
    let PollIntervals { pace, heartbeat, live, .. } = intervals;
    let status = &live.merger;
    let flush = |merger: &mut Merger, collector: &mut Collector, kind| {
        let (wall_offset, mut bytes) = (collector.clock.wall_offset(), 0);
        merger.flush(kind, |records| {
            bytes += records.len();
            out.send(SinkMessage::Block(Block { records, wall_offset, frames: Vec::new() }));
        });
        bytes
    };
    let mut stalled_since = None;
    loop {
        merger.set_debug(status.debug.load(Relaxed));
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
        status.advances.fetch_add((!round.stuck).into(), Relaxed);
        status.lag.store(collector.clock.now().saturating_sub(watermark), Relaxed);
        status.held_bytes.store(merger.held_bytes() as u64, Relaxed);
        if collector.is_outdated() {
            status.outdated.notify_one();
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
    match live.held_starts() {
        Ok(records) if records.is_empty() => {}
        Ok(records) => {
            let (records, wall_offset) = (records.into(), collector.clock.wall_offset());
            out.send(SinkMessage::Block(Block { records, wall_offset, frames: Vec::new() }));
        }
        Err(error) => log::error!("cannot read the spans that are still open: {error}"),
    }
    out.send(SinkMessage::End(collector.skipped(), collector.stopper.closed_at()));
}

async fn feed(
    sink: &mut dyn Sink,
    mut messages: Receiver<SinkMessage>,
    arrived: &Notify,
    progress: &AtomicU64,
    live: &LiveState,
) -> io::Result<Summary> {
    loop {
        let block = match next(sink, &mut messages, arrived).await? {
            SinkMessage::Block(block) => block,
            SinkMessage::End(skipped, ended) => {
                let end = LossAccount::ending(skipped, ended, live.kernel_spans());
                sink.finish(&end)?;
                return Ok(live.loss.final_summary(&end));
            }
        };
        sink.write(&block)?;
        progress.fetch_add(1, Relaxed);
    }
}

/// Flushes before it waits, and once more when any stage that holds blocks back has given up.
async fn next(
    sink: &mut dyn Sink,
    messages: &mut Receiver<SinkMessage>,
    arrived: &Notify,
) -> io::Result<SinkMessage> {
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
