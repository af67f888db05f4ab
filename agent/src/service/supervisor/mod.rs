//! Supervises one capture, in a task that may block: arming can take long, and so can closing.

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

/// The service's handle on one capture's supervisor.
pub struct SupervisorHandle {
    /// The capture that it runs.
    pub spec: CaptureSpec,
    /// The level of `queue-debug`. Dropping it stops the capture.
    pub debug: watch::Sender<u8>,
    changes: mpsc::UnboundedSender<Reconfiguration>,
    /// It closes once the capture is running, or is known not to be able to.
    pub started: Option<oneshot::Receiver<String>>,
    /// It closes once the capture's outputs are flushed.
    stopped: oneshot::Receiver<Infallible>,
}

impl SupervisorHandle {
    pub fn start(name: &str, spec: CaptureSpec, context: SupervisorContext) -> io::Result<Self> {
        let (debug, debug_level) = watch::channel(spec.config.options.capture.queue_debug);
        let ((reply, started), (alive, stopped)) = (oneshot::channel(), oneshot::channel());
        let (changes, reconfigurations) = mpsc::unbounded_channel();
        let first = Reconfiguration { spec: spec.clone(), reply: Some(reply) };
        let mut work = Supervisor::new(name, first, context, debug_level, reconfigurations);
        task::start_reactor()?;
        task::spawn("tripline-job", async move {
            work.until_stopped().await;
            drop(alive);
        })?;
        Ok(Self { spec, debug, changes, started: Some(started), stopped })
    }

    /// Replaces the capture. If the new one cannot be armed, the old one goes on, and this says
    /// why.
    pub async fn change(&mut self, spec: CaptureSpec) -> Result<(), String> {
        let (reply, refusal) = oneshot::channel();
        let change = Reconfiguration { spec: spec.clone(), reply: Some(reply) };
        self.changes.send(change).map_err(|_| "its task has ended")?;
        refusal.await.map_or(Ok(()), Err).map(|()| self.spec = spec)
    }

    /// Tells it to stop now. The result is ready once it has.
    pub fn stop(self) -> oneshot::Receiver<Infallible> {
        self.stopped
    }
}
