//! Spreads a sink's work over cores while one is not enough, and keeps its order.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// The one thread that merges, or the one that writes, could not keep more workers busy.
const MAX_THREADS: usize = 8;
/// A sink that has taken this many bytes of records without a pause is behind.
const BACKLOG: usize = 4 << 20;

/// The first sink that falls behind starts the pool, whose threads take that sink's priority.
static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().ok()?.get();
    let pool = ThreadPoolBuilder::new().thread_name(|_| "tripline-worker".into());
    (cores > 1).then(|| pool.num_threads(cores.min(MAX_THREADS)).build().ok())?
});

/// Runs jobs on other threads and returns them in order. A `Job` holds its buffers and its result.
pub struct WorkerPool<Job> {
    /// The jobs that are running, oldest first.
    busy: VecDeque<Receiver<Job>>,
    since_pause: usize,
}

impl<Job> Default for WorkerPool<Job> {
    fn default() -> Self {
        Self { busy: VecDeque::new(), since_pause: 0 }
    }
}

impl<Job: Send + 'static> WorkerPool<Job> {
    /// Whether these bytes should go to a worker. Once true, it stays so until [`Self::pause`].
    pub fn is_needed(&mut self, bytes: usize) -> bool {
        self.since_pause = self.since_pause.saturating_add(bytes);
        self.since_pause > BACKLOG && POOL.is_some()
    }

    /// Notes that the sink has caught up. Join every job first.
    pub fn pause(&mut self) {
        self.since_pause = 0;
    }

    pub fn start(&mut self, job: impl FnOnce() -> Job + Send + 'static) {
        let (done, result) = mpsc::sync_channel(1);
        let job = move || drop(done.send(job()));
        match &*POOL {
            Some(pool) => pool.spawn_fifo(job),
            None => job(),
        }
        self.busy.push_back(result);
    }

    /// Whether a job must be joined before another starts.
    pub fn is_full(&self) -> bool {
        self.busy.len() >= POOL.as_ref().map_or(1, |pool| 2 * pool.current_num_threads())
    }

    /// Waits for the oldest job.
    pub fn join_oldest(&mut self) -> Option<Job> {
        Some(self.busy.pop_front()?.recv().expect("a job that panics ends the process"))
    }
}
