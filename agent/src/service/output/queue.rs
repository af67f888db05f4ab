//! The bounded queue between a capture and one of its outputs. Whoever pushes never waits.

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
/// The blocks on either side of a dropped stretch may each keep a whole chunk of the merger's.
const DROPPED_COST: usize = 256 << 10;
const POISONED: &str = "nothing panics while it holds the queue";

pub enum Item {
    Block(Block),
    Dropped(DroppedRange),
    /// The user asks for a snapshot.
    Trigger,
}

impl Item {
    fn cost(&self) -> usize {
        match self {
            Self::Block(block) => size_of::<Self>() + block.records.len() + 8 * block.frames.len(),
            Self::Dropped(_) => DROPPED_COST,
            Self::Trigger => 0,
        }
    }
}

pub enum Next {
    Item(Item),
    Deadline,
    End,
}

#[derive(Default)]
struct State {
    items: VecDeque<Item>,
    bytes: usize,
    closed: bool,
    done: bool,
}

pub struct Queue {
    /// The kind of output.
    pub name: &'static str,
    /// By event.
    pub dropped: Box<[AtomicU64]>,
    /// Events and spans that were stored or accepted.
    pub delivered: AtomicU64,
    /// Of those, the records that a collector then said it would not keep.
    pub rejected: AtomicU64,
    pub failing: AtomicBool,
    pending: Mutex<DroppedRange>,
    state: Mutex<State>,
    changed: Condvar,
    /// The same, for the output while it needs no thread.
    arrived: Notify,
}

impl Queue {
    pub fn new(name: &'static str, events: usize) -> Self {
        let dropped = (0..events).map(|_| AtomicU64::new(0)).collect();
        let (delivered, rejected, failing, pending, state, changed, arrived) = Default::default();
        Self { name, dropped, delivered, rejected, failing, pending, state, changed, arrived }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(POISONED)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
        self.arrived.notify_one();
    }

    fn wait(&self, until: Instant, ready: fn(&State) -> bool) -> MutexGuard<'_, State> {
        let time = until.saturating_duration_since(Instant::now());
        self.changed.wait_timeout_while(self.state(), time, |it| !ready(it)).expect(POISONED).0
    }

    /// What the output has taken, and not yet committed.
    pub fn pending(&self) -> MutexGuard<'_, DroppedRange> {
        self.pending.lock().expect(POISONED)
    }

    pub fn bytes(&self) -> usize {
        self.state().bytes
    }

    pub fn count_dropped(&self, stretch: &DroppedRange) {
        stretch.hits().for_each(|(event, hits)| _ = self.dropped[event].fetch_add(hits, Relaxed));
    }

    pub fn push(&self, block: &Block) {
        let mut item = Item::Block(block.clone());
        if self.bytes() + item.cost() > MAX_BYTES {
            let mut stretch = DroppedRange::default();
            stretch.add(block);
            self.count_dropped(&stretch);
            item = Item::Dropped(stretch);
        }
        self.append(item);
    }

    pub fn append(&self, item: Item) {
        self.change(|state| match (state.items.back_mut(), item) {
            (Some(Item::Dropped(earlier)), Item::Dropped(later)) => earlier.join(later),
            (Some(Item::Trigger), Item::Trigger) => {}
            (_, item) => {
                state.bytes += item.cost();
                state.items.push_back(item);
            }
        });
    }

    pub async fn next(&self, deadline: Option<Instant>) -> Next {
        let next = async {
            loop {
                match self.pop() {
                    Some(next) => return next,
                    None => self.arrived.notified().await,
                }
            }
        };
        match deadline {
            Some(deadline) => timeout_at(deadline.into(), next).await.unwrap_or(Next::Deadline),
            None => next.await,
        }
    }

    fn pop(&self) -> Option<Next> {
        let mut state = self.state();
        let Some(item) = state.items.pop_front() else { return state.closed.then_some(Next::End) };
        state.bytes -= item.cost();
        Some(Next::Item(item))
    }

    /// Sleeps, and says whether it was for the whole time: the end of the stream cuts it short.
    pub fn pause(&self, time: Duration) -> bool {
        !self.wait(Instant::now() + time, |it| it.closed).closed
    }

    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    pub fn mark_done(&self) {
        self.change(|state| state.done = true);
    }

    /// Whether the output has taken everything in time. If not, the rest is dropped.
    pub fn drain(&self, deadline: Instant) -> bool {
        let mut state = self.wait(deadline, |it| it.done);
        let mut rest = std::mem::take(&mut *self.pending());
        state.bytes = 0;
        for item in state.items.drain(..) {
            if let Item::Block(block) = item {
                rest.add(&block);
            }
        }
        self.count_dropped(&rest);
        state.done
    }
}
