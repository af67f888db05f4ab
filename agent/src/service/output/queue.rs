//! The bounded queue between a capture and one of its outputs. There is no backpressure: a full
//! queue drops blocks, and marks the gap.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::timeout_at;
use tripline_stream::model::stream::Block;

use super::dropped_range::DroppedRange;

const MAX_BYTES: usize = 8 << 20;
/// The blocks on either side of a dropped range may each keep a whole chunk of the merger's.
const DROPPED_COST: usize = 256 << 10;
const POISONED: &str = "nothing panics while it holds the queue";

pub enum QueueItem {
    Block(Block),
    Dropped(DroppedRange),
    /// The user asks for a snapshot.
    Trigger,
}

impl QueueItem {
    fn cost(&self) -> usize {
        match self {
            Self::Block(block) => size_of::<Self>() + block.records.len() + 8 * block.frames.len(),
            Self::Dropped(_) => DROPPED_COST,
            Self::Trigger => 0,
        }
    }
}

pub enum QueueEvent {
    Item(QueueItem),
    Deadline,
    End,
}

#[derive(Default)]
struct QueueState {
    items: VecDeque<QueueItem>,
    bytes: usize,
    closed: bool,
    done: bool,
}

pub struct Queue {
    /// The kind of output.
    pub name: &'static str,
    /// The hits of each event that were dropped.
    pub dropped: Box<[AtomicU64]>,
    /// The number of events and spans that were stored or accepted.
    pub delivered: AtomicU64,
    /// The number of delivered records that a collector then said it would not keep.
    pub rejected: AtomicU64,
    pub failing: AtomicBool,
    pending: Mutex<DroppedRange>,
    state: Mutex<QueueState>,
    changed: Condvar,
    /// It signals a change as `changed` does, but to an idle output, which holds no thread.
    arrived: Notify,
}

impl Queue {
    pub fn new(name: &'static str, events: usize) -> Self {
        let dropped = (0..events).map(|_| AtomicU64::new(0)).collect();
        let (delivered, rejected, failing, pending, state, changed, arrived) = Default::default();
        Self { name, dropped, delivered, rejected, failing, pending, state, changed, arrived }
    }

    fn state(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().expect(POISONED)
    }

    fn change(&self, change: impl FnOnce(&mut QueueState)) {
        change(&mut self.state());
        self.changed.notify_all();
        self.arrived.notify_one();
    }

    fn wait(&self, until: Instant, ready: fn(&QueueState) -> bool) -> MutexGuard<'_, QueueState> {
        let time = until.saturating_duration_since(Instant::now());
        self.changed
            .wait_timeout_while(self.state(), time, |state| !ready(state))
            .expect(POISONED)
            .0
    }

    /// What the output has taken, and not yet committed.
    pub fn pending(&self) -> MutexGuard<'_, DroppedRange> {
        self.pending.lock().expect(POISONED)
    }

    pub fn bytes(&self) -> usize {
        self.state().bytes
    }

    pub fn count_dropped(&self, range: &DroppedRange) {
        range.hits().for_each(|(event, hits)| _ = self.dropped[event].fetch_add(hits, Relaxed));
    }

    pub fn push(&self, block: &Block) {
        let mut item = QueueItem::Block(block.clone());
        if self.bytes() + item.cost() > MAX_BYTES {
            let mut range = DroppedRange::default();
            range.add(block);
            self.count_dropped(&range);
            item = QueueItem::Dropped(range);
        }
        self.append(item);
    }

    pub fn append(&self, item: QueueItem) {
        self.change(|state| match (state.items.back_mut(), item) {
            (Some(QueueItem::Dropped(earlier)), QueueItem::Dropped(later)) => earlier.join(later),
            (Some(QueueItem::Trigger), QueueItem::Trigger) => {}
            (_, item) => {
                state.bytes += item.cost();
                state.items.push_back(item);
            }
        });
    }

    pub async fn next(&self, deadline: Option<Instant>) -> QueueEvent {
        let next = async {
            loop {
                match self.pop() {
                    Some(next) => return next,
                    None => self.arrived.notified().await,
                }
            }
        };
        match deadline {
            Some(deadline) => {
                timeout_at(deadline.into(), next).await.unwrap_or(QueueEvent::Deadline)
            }
            None => next.await,
        }
    }

    fn pop(&self) -> Option<QueueEvent> {
        let mut state = self.state();
        let Some(item) = state.items.pop_front() else {
            return state.closed.then_some(QueueEvent::End);
        };
        state.bytes -= item.cost();
        Some(QueueEvent::Item(item))
    }

    /// Sleeps, and says whether it was for the whole time: the end of the stream cuts it short.
    pub fn pause(&self, time: Duration) -> bool {
        !self.wait(Instant::now() + time, |state| state.closed).closed
    }

    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    pub fn mark_done(&self) {
        self.change(|state| state.done = true);
    }

    /// Whether the output has taken everything in time. If not, the rest is dropped.
    pub fn drain(&self, deadline: Instant) -> bool {
        let mut state = self.wait(deadline, |state| state.done);
        let mut rest = std::mem::take(&mut *self.pending());
        state.bytes = 0;
        for item in state.items.drain(..) {
            if let QueueItem::Block(block) = item {
                rest.add(&block);
            }
        }
        self.count_dropped(&rest);
        state.done
    }
}
