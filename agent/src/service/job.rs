//! The service's handle on one capture, which is a task that may block: arming can take long, and
//! so can closing.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};

use super::prepared::Order;
use super::view::Shared;
use super::work::{Change, Work};
use crate::sys::task;

/// What all jobs share.
#[derive(Clone)]
pub struct Setting {
    pub shared: Shared,
    pub heartbeat: Duration,
    /// Held while arming, which takes more memory than anything else.
    pub turn: Arc<Mutex<()>>,
}

pub struct Job {
    /// What it runs.
    pub order: Order,
    /// The level of `queue-debug`. Dropping it stops the job.
    pub debug: watch::Sender<u8>,
    changes: mpsc::UnboundedSender<Change>,
    /// Closes once the job is running, or knows why not.
    settled: Option<oneshot::Receiver<String>>,
    /// Closes once its outputs are flushed.
    stopped: oneshot::Receiver<Infallible>,
}

impl Job {
    pub fn start(name: &str, order: Order, setting: Setting) -> io::Result<Self> {
        let (debug, levels) = watch::channel(order.config.options.capture.queue_debug);
        let ((unsettled, settled), (alive, stopped)) = (oneshot::channel(), oneshot::channel());
        let (changes, inbox) = mpsc::unbounded_channel();
        let first = Change { order: order.clone(), unsettled: Some(unsettled) };
        let mut work = Work::new(name, first, setting, levels, inbox);
        task::start_reactor()?;
        task::spawn("tripline-job", async move {
            work.until_stopped().await;
            drop(alive);
        })?;
        Ok(Self { order, debug, changes, settled: Some(settled), stopped })
    }

    pub async fn settled(&mut self) {
        if let Some(settled) = self.settled.take() {
            let _ = settled.await;
        }
    }

    /// If the new order cannot be armed, the job goes on with the old one, and this says why.
    pub async fn change(&mut self, order: Order) -> Result<(), String> {
        let (unsettled, settled) = oneshot::channel();
        let change = Change { order: order.clone(), unsettled: Some(unsettled) };
        self.changes.send(change).map_err(|_| "its task has ended")?;
        settled.await.map_or(Ok(()), Err).map(|()| self.order = order)
    }

    /// Tells it to stop now. The result is ready once it has.
    pub fn stop(self) -> oneshot::Receiver<Infallible> {
        self.stopped
    }
}
