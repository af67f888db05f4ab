//! Tasks that may block, each on a thread of its own, which it gives up while it is idle.
//!
//! No task ever waits for another's thread. A process with few of them keeps all their threads.

use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use std::{io, thread};

use rustix::process::{getpriority_process, setpriority_process};
use tokio::runtime::{self, Handle};
use tokio::time::{sleep, timeout};

use super::readiness;

/// The nice value of a task that must keep up with the kernel. At 0 it would lose a fifth of a
/// flood to eight busy threads.
const URGENT: i32 = -19;
/// This many threads stay, idle or not.
const PERMANENT_THREADS: usize = 32;
/// How long any other waits for more work, and the pause after a thread could not be started.
const LINGER: Duration = Duration::from_millis(200);
const POISONED: &str = "nothing panics while it holds a task's state";

static THREADS: AtomicUsize = AtomicUsize::new(0);
static REACTOR: OnceLock<Handle> = OnceLock::new();

/// Gives the tasks Tokio's timers and descriptors, and so lets them give up their threads.
pub fn start_reactor() -> io::Result<()> {
    if REACTOR.get().is_none() {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        thread::Builder::new().name("tripline-wake".into()).spawn(move || {
            set_nice(URGENT);
            runtime.block_on(std::future::pending::<()>());
        })?;
        REACTOR.get_or_init(|| handle);
    }
    Ok(())
}

/// On Linux this is the calling thread's own value. Without the right, it stays as it is.
fn set_nice(nice: i32) {
    let _ = setpriority_process(None, nice);
}

/// Runs a task at the caller's priority.
pub fn spawn(name: &str, work: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    Task::spawn(name, getpriority_process(None)?, Box::pin(work))
}

pub fn spawn_urgent(name: &str, work: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    Task::spawn(name, URGENT, Box::pin(work))
}

/// Waits without a thread for a descriptor to be readable, if there are threads to be saved.
/// Returns how long the caller must still wait by itself, which wakes it sooner.
pub async fn stand_by(fd: BorrowedFd<'_>, longest: Duration) -> Duration {
    let is_crowded = REACTOR.get().is_some() && THREADS.load(Relaxed) > PERMANENT_THREADS;
    if !is_crowded {
        return longest;
    }
    let _ = timeout(longest, readiness::readable(fd)).await;
    Duration::ZERO
}

type BoxedFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

struct Task {
    name: String,
    nice: i32,
    state: Mutex<TaskState>,
    woken: Condvar,
}

struct TaskState {
    /// The future, which is here while no thread runs it.
    work: Option<BoxedFuture>,
    has_thread: bool,
    is_woken: bool,
}

impl Task {
    fn spawn(name: &str, nice: i32, work: BoxedFuture) -> io::Result<()> {
        let state = Mutex::new(TaskState { work: Some(work), has_thread: true, is_woken: false });
        Arc::new(Self { name: name.into(), nice, state, woken: Condvar::new() }).start_thread()
    }

    fn state(&self) -> MutexGuard<'_, TaskState> {
        self.state.lock().expect(POISONED)
    }

    fn start_thread(self: Arc<Self>) -> io::Result<()> {
        thread::Builder::new().name(self.name.clone()).spawn(|| self.run()).map(drop)
    }

    fn run(self: Arc<Self>) {
        THREADS.fetch_add(1, Relaxed);
        set_nice(self.nice);
        let _reactor = REACTOR.get().map(Handle::enter);
        let mut work = self.state().work.take().expect("a task has one thread at a time");
        let waker = Waker::from(self.clone());
        while work.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            let is_idle = |state: &mut TaskState| !state.is_woken;
            let mut state =
                self.woken.wait_timeout_while(self.state(), LINGER, is_idle).expect(POISONED).0;
            let one_fewer = |threads| (threads > PERMANENT_THREADS).then(|| threads - 1);
            if !state.is_woken && THREADS.fetch_update(Relaxed, Relaxed, one_fewer).is_ok() {
                (state.work, state.has_thread) = (Some(work), false);
                return;
            }
            self.woken.wait_while(state, is_idle).expect(POISONED).is_woken = false;
        }
        THREADS.fetch_sub(1, Relaxed);
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut state = self.state();
        if std::mem::replace(&mut state.has_thread, true) {
            state.is_woken = true;
            return self.woken.notify_one();
        }
        drop(state);
        if let Err(error) = self.clone().start_thread() {
            log::debug!("{} waits for a thread: {error}", self.name);
            self.state().has_thread = false;
            REACTOR.get().expect("only a service has many tasks").spawn(async {
                sleep(LINGER).await;
                self.wake();
            });
        }
    }
}
