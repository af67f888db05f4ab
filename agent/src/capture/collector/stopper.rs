//! Ends a capture from any thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::event::{EventfdFlags, eventfd};

use crate::capture::clock::Clock;
use crate::capture::shared::SharedMaps;

/// Closes the gate from another thread, and wakes the collector.
#[derive(Clone)]
pub struct Stopper(Arc<StopState>);

struct StopState {
    shared: Arc<SharedMaps>,
    /// When the gate was closed, or zero.
    closed_at: AtomicU64,
    clock: Clock,
    requested: AtomicBool,
    wakeup: OwnedFd,
}

impl Stopper {
    pub(super) fn new(shared: Arc<SharedMaps>) -> io::Result<Self> {
        let (clock, wakeup) = (Clock::new(), eventfd(0, EventfdFlags::CLOEXEC)?);
        Ok(Self(Arc::new(StopState {
            shared,
            closed_at: 0.into(),
            clock,
            requested: false.into(),
            wakeup,
        })))
    }

    /// Becomes readable at a stop.
    pub(super) fn wakeup(&self) -> BorrowedFd<'_> {
        self.0.wakeup.as_fd()
    }

    pub fn stop(&self) {
        let StopState { shared, closed_at, clock, requested, wakeup } = &*self.0;
        let _ = closed_at.compare_exchange(0, clock.now(), SeqCst, SeqCst);
        for cpu in (0..shared.possible_cpus).map(|cpu| shared.cpu(cpu)) {
            [cpu.open, cpu.open_for_ends].iter().for_each(|gate| gate.store(0, SeqCst));
        }
        requested.store(true, SeqCst);
        let _ = rustix::io::write(wakeup, &1u64.to_ne_bytes());
    }

    pub fn closed_at(&self) -> u64 {
        self.0.closed_at.load(SeqCst)
    }

    /// A round that starts after this is true, and reads every CPU to its end, is the last one
    /// needed.
    pub fn is_stopped(&self) -> bool {
        self.0.requested.load(SeqCst)
    }
}
