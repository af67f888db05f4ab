//! Tries a changed capture out while the old one still runs, so that a failure costs nothing.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::sleep;

use super::arm::{ArmedCapture, CaptureSpec};
use super::variable_owners::Image;
use crate::capture;
use crate::diagnose::error_chain;
use crate::host::cgroup::unit;
use crate::service::status::SharedStatus;
use crate::stat::counters;

/// What all supervisors share.
#[derive(Clone)]
pub struct SupervisorContext {
    pub shared: SharedStatus,
    pub heartbeat: Duration,
    /// A permit is held while arming, which takes more memory than anything else.
    pub arming: Arc<Semaphore>,
}

pub struct Reconfiguration {
    pub spec: CaptureSpec,
    /// It is dropped once the change is in force, or is sent the reason for a refusal. A change
    /// that no reload asked for has none.
    pub reply: Option<oneshot::Sender<String>>,
}

/// Where a supervisor's changes arrive.
pub struct Reconfigurations {
    pub name: String,
    pub context: SupervisorContext,
    pub changes: mpsc::UnboundedReceiver<Reconfiguration>,
}

impl Reconfigurations {
    pub async fn arm(&self, spec: &CaptureSpec, owners: &[Image]) -> Result<ArmedCapture> {
        let _permit = self.context.arming.acquire().await;
        ArmedCapture::new(&self.name, spec, owners, self.context.heartbeat)
    }

    /// Refuses the changes that cannot be armed, until one can. A unit that no longer has the
    /// `cgroup_name` that it is armed for, as when its alias is installed, is a change too.
    pub async fn next(
        &mut self,
        current: &CaptureSpec,
        cgroup_name: Option<&str>,
    ) -> Reconfiguration {
        let heartbeat = self.context.heartbeat;
        let renamed = || async {
            let unit = current.config.options.capture.unit.as_deref();
            let Some((unit, armed)) = unit.zip(cgroup_name) else { return pending().await };
            sleep(heartbeat).await;
            while unit::cgroup_name(unit) == armed {
                sleep(heartbeat).await;
            }
        };
        loop {
            let change = tokio::select! {
                Some(change) = self.changes.recv() => change,
                () = renamed() => Reconfiguration { spec: current.clone(), reply: None },
            };
            let armed = match change.spec.owners() {
                Ok(Some(owners)) => self.arm(&change.spec, &owners).await.map(drop),
                waiting_or_failed => waiting_or_failed.map(drop),
            };
            let may_lack_slots = |error: &anyhow::Error| {
                let is_kernels = error.is::<capture::Error>() || error.is::<counters::Error>();
                is_kernels && current.has_watchpoints() && change.spec.has_watchpoints()
            };
            match armed {
                // It is armed again once the old capture has ended, so that no hit is in both.
                Ok(()) => return change,
                Err(error) if change.reply.is_none() || may_lack_slots(&error) => {
                    return change;
                }
                Err(error) => {
                    drop(change.reply.map(|reply| reply.send(error_chain::describe(&error))))
                }
            }
        }
    }
}
