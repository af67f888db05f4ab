//! Flushes a sink at its deadline, also when no block arrives.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Instant;
use std::{io, thread};

use crate::loss::Summary;
use crate::model::stream::{Block, Sink};

pub trait Timed: Sink {
    /// When [`Sink::flush`] next has work to do.
    fn deadline(&self) -> Option<Instant>;
}

/// A sink with a thread that sleeps until the deadline, and for ever when there is none.
pub struct Timer<S>(TimerHandle<S>);

/// Reaches the sink inside a [`Timer`] from another thread.
pub struct TimerHandle<S>(Arc<(Mutex<TimerState<S>>, Condvar)>);

struct TimerState<S> {
    /// The sink is `None` once it has failed or the timer is dropped.
    sink: Option<S>,
    /// The error of a call that nobody was waiting for. The next call returns it.
    error: Option<io::Error>,
    wakes_at: Option<Instant>,
}

const POISONED: &str = "a sink panicked";

impl<S: Timed + 'static> Timer<S> {
    pub fn new(sink: S) -> io::Result<Self> {
        let state = TimerState { sink: Some(sink), error: None, wakes_at: None };
        let timer = Self(TimerHandle(Arc::new((Mutex::new(state), Condvar::new()))));
        let remote = timer.remote();
        thread::Builder::new().name("tripline-timer".into()).spawn(move || remote.run())?;
        Ok(timer)
    }

    pub fn remote(&self) -> TimerHandle<S> {
        TimerHandle(self.0.0.clone())
    }
}

impl<S> TimerHandle<S> {
    fn lock(&self) -> MutexGuard<'_, TimerState<S>> {
        self.0.0.lock().expect(POISONED)
    }
}

impl<S: Timed> TimerHandle<S> {
    /// Does nothing once the sink has failed or is gone.
    pub fn tell(&self, call: impl FnOnce(&mut S)) {
        self.lock().sink.as_mut().map(call);
        self.0.1.notify_one();
    }

    fn with(&self, call: impl FnOnce(&mut S) -> io::Result<()>) -> io::Result<()> {
        let state = &mut *self.lock();
        let Some(sink) = &mut state.sink else {
            return Err(state.error.take().unwrap_or_else(|| io::Error::other("it is closed")));
        };
        let result = call(sink);
        if sink.deadline().is_some_and(|due| state.wakes_at.is_none_or(|wakes| due < wakes)) {
            self.0.1.notify_one();
        }
        result
    }

    fn run(&self) {
        let mut state = self.lock();
        while let Some(sink) = &mut state.sink {
            if let Err(error) = sink.flush() {
                (state.sink, state.error) = (None, Some(error));
                return;
            }
            state.wakes_at = sink.deadline();
            state = match state.wakes_at.map(|due| due.saturating_duration_since(Instant::now())) {
                Some(wait) => self.0.1.wait_timeout(state, wait).expect(POISONED).0,
                None => self.0.1.wait(state).expect(POISONED),
            };
        }
    }
}

impl<S: Timed> Sink for Timer<S> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.0.with(|sink| sink.write(block))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.with(S::flush)
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.0.with(|sink| sink.finish(summary))
    }
}

impl<S> Drop for Timer<S> {
    fn drop(&mut self) {
        self.0.lock().sink = None;
        self.0.0.1.notify_one();
    }
}
