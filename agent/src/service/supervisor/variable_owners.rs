//! Finds the processes of a unit that have a capture's named variables.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::host::cgroup::unit;
use crate::plan::resolve::watchpoint;
use crate::service::config;
use crate::spec::event::{EventSpec, SourceSpec, WatchpointSpec};
use crate::sys::readiness::or_never;

pub struct OwnerFinder {
    pub unit: String,
    watchpoints: Vec<(EventSpec, WatchpointSpec)>,
}

/// A process, and the inode of the program that it runs.
pub type Image = (u32, Option<u64>);

pub fn image(pid: u32) -> Image {
    (pid, fs::metadata(format!("/proc/{pid}/exe")).ok().map(|program| program.ino()))
}

/// Ends when one of the processes runs another program, and never if there are none.
pub async fn until_one_execs(images: &[Image], poll: Duration) {
    let runs_another =
        |&(pid, program): &Image| image(pid).1.is_some_and(|now| Some(now) != program);
    while !images.iter().any(runs_another) {
        or_never((!images.is_empty()).then(|| tokio::time::sleep(poll))).await;
    }
}

impl OwnerFinder {
    /// Returns `None` for a capture that the kernel can follow by itself.
    pub fn of(config: &config::CaptureConfig) -> Option<Self> {
        let capture = &config.options.capture;
        let named = |spec: &EventSpec| match &spec.source {
            SourceSpec::Watchpoint(variable) if watchpoint::names_a_process_variable(variable) => {
                watchpoint::term(spec, "arm").is_none().then(|| (spec.clone(), variable.clone()))
            }
            _ => None,
        };
        let watchpoints: Vec<_> = capture.events.events().filter_map(named).collect();
        Some(Self { unit: capture.unit.clone()?, watchpoints })
            .filter(|finder| !finder.watchpoints.is_empty())
    }

    pub fn images(&self) -> Vec<Image> {
        unit::processes(&unit::cgroup_name(&self.unit)).into_iter().map(image).collect()
    }

    /// The processes that have every variable. If there are some and none has, the error is the
    /// first's.
    pub fn owners(&self, images: &[Image]) -> Result<Vec<Image>> {
        let locate = |pid| {
            self.watchpoints.iter().try_for_each(|(spec, variable)| {
                let found = watchpoint::locate(spec, variable, Some(pid)).map(drop);
                found.with_context(|| format!("no process of {} has {}", self.unit, spec.label()))
            })
        };
        let (mut owners, mut failure) = (Vec::new(), None);
        for &(pid, program) in images {
            match locate(pid) {
                Ok(()) => owners.push((pid, program)),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        failure.filter(|_| owners.is_empty()).map_or(Ok(owners), Err)
    }
}
