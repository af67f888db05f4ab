//! The service's handle on one capture, which is a task that may block: arming can take long, and
//! so can closing.

pub mod arm;
mod lifecycle;
pub mod pinned_ids;
pub mod reconfigure;
mod variable_owners;

use std::convert::Infallible;
use std::io;

use tokio::sync::{mpsc, oneshot, watch};

use self::arm::CaptureSpec;
use self::lifecycle::Supervisor;
use self::reconfigure::{Reconfiguration, SupervisorContext};
use crate::sys::task;

pub struct SupervisorHandle {
    /// What it runs.
    pub spec: CaptureSpec,
    /// The level of `queue-debug`. Dropping it stops the job.
    pub debug: watch::Sender<u8>,
    changes: mpsc::UnboundedSender<Reconfiguration>,
    /// Closes once the job is running, or knows why not.
    settled: Option<oneshot::Receiver<String>>,
    /// Closes once its outputs are flushed.
    stopped: oneshot::Receiver<Infallible>,
}

impl SupervisorHandle {
    pub fn start(name: &str, spec: CaptureSpec, context: SupervisorContext) -> io::Result<Self> {
        let (debug, levels) = watch::channel(spec.config.options.capture.queue_debug);
        let ((reply, settled), (alive, stopped)) = (oneshot::channel(), oneshot::channel());
        let (changes, inbox) = mpsc::unbounded_channel();
        let first = Reconfiguration { spec: spec.clone(), reply: Some(reply) };
        let mut work = Supervisor::new(name, first, context, levels, inbox);
        task::start_reactor()?;
        task::spawn("tripline-job", async move {
            work.until_stopped().await;
            drop(alive);
        })?;
        Ok(Self { spec, debug, changes, settled: Some(settled), stopped })
    }

    pub async fn settled(&mut self) {
        if let Some(settled) = self.settled.take() {
            let _ = settled.await;
        }
    }

    /// If the new order cannot be armed, the job goes on with the old one, and this says why.
    pub async fn change(&mut self, spec: CaptureSpec) -> Result<(), String> {
        let (reply, settled) = oneshot::channel();
        let change = Reconfiguration { spec: spec.clone(), reply: Some(reply) };
        self.changes.send(change).map_err(|_| "its task has ended")?;
        settled.await.map_or(Ok(()), Err).map(|()| self.spec = spec)
    }

    /// Tells it to stop now. The result is ready once it has.
    pub fn stop(self) -> oneshot::Receiver<Infallible> {
        self.stopped
    }
}
