//! Tries a changed capture out while the old one still runs, so that a failure costs nothing.

use std::future::pending;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::follow::Image;
use super::job::Setting;
use super::prepared::{Order, Prepared};
use super::work::Change;
use crate::capture;
use crate::host::unit;
use crate::session::refusal;
use crate::stat::counters;

/// Where a job's changes arrive.
pub struct Inbox {
    pub name: String,
    pub setting: Setting,
    pub changes: mpsc::UnboundedReceiver<Change>,
}

impl Inbox {
    pub fn arm(&self, order: &Order, owners: &[Image]) -> Result<Prepared> {
        let _turn = self.setting.turn.lock();
        Prepared::new(&self.name, order, owners, self.setting.heartbeat)
    }

    /// Refuses the changes that cannot be armed, until one can. A unit that no longer has the
    /// `cgroup_name` that it is armed for, as when its alias is installed, is a change too.
    pub async fn next(&mut self, current: &Order, cgroup_name: Option<&str>) -> Change {
        let heartbeat = self.setting.heartbeat;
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
                () = renamed() => Change { order: current.clone(), unsettled: None },
            };
            let armed = change.order.owners().and_then(|owners| {
                owners.map(|owners| self.arm(&change.order, &owners)).transpose()
            });
            let may_lack_slots = |error: &anyhow::Error| {
                let is_kernels = error.is::<capture::Error>() || error.is::<counters::Error>();
                is_kernels && current.has_watchpoints() && change.order.has_watchpoints()
            };
            match armed {
                // It is armed again once the old capture has ended, so that no hit is in both.
                Ok(_) => return change,
                Err(error) if change.unsettled.is_none() || may_lack_slots(&error) => {
                    return change;
                }
                Err(error) => drop(change.unsettled.map(|it| it.send(refusal::describe(&error)))),
            }
        }
    }
}
