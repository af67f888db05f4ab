//! Shares the table of marks, and the hooks that keep it, between captures that would fill it
//! alike.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use aya::maps::MapData;

use crate::capture::loader::footprint::Footprint;
use crate::plan::event::PlannedEvent;
use crate::spec::scope::{Scope, Tasks};

/// All that a table's contents depend on.
#[derive(Clone, Copy, PartialEq)]
pub enum MarksKey {
    Host,
    /// The programs look at a task's cgroup itself, so the table is the same for every cgroup.
    Cgroup,
    /// Its captures end with it, so the id cannot come to mean another process.
    Process {
        pid: u32,
        inherit: bool,
    },
}

impl MarksKey {
    /// The key of a capture, unless its programs keep marks of their own, as for rereading strings.
    pub fn of(scope: &Scope, planned: &[PlannedEvent], looks_up: bool) -> Option<Self> {
        let writes_marks = |event: &PlannedEvent| {
            event.origin.traits().tracks_scheduling || event.has_string_arguments()
        };
        if looks_up || planned.iter().any(writes_marks) {
            return None;
        }
        match (&scope.tasks, &scope.unit) {
            (Tasks::All, None) => Some(Self::Host),
            (Tasks::All | Tasks::Cgroup(_), _) => {
                planned.iter().all(|event| event.ty.subject().is_none()).then_some(Self::Cgroup)
            }
            (Tasks::Processes(pids), None) if let &[pid] = &pids[..] => {
                Some(Self::Process { pid, inherit: scope.inherit })
            }
            _ => None,
        }
    }
}

pub struct SharedMarks {
    pub table: Arc<MapData>,
    pub _hooks: Vec<OwnedFd>,
    /// The footprint of the capture that made them, since the hooks hold its maps.
    pub _footprint: Arc<Footprint>,
}

fn known() -> MutexGuard<'static, Vec<(MarksKey, Weak<SharedMarks>)>> {
    static KNOWN: Mutex<Vec<(MarksKey, Weak<SharedMarks>)>> = Mutex::new(Vec::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    known.retain(|(_, marks)| marks.strong_count() > 0);
    known
}

impl SharedMarks {
    pub fn find(key: MarksKey) -> Option<Arc<Self>> {
        known().iter().filter(|entry| entry.0 == key).find_map(|entry| entry.1.upgrade())
    }

    /// Offers a table that is complete to later captures.
    pub fn publish(self, key: Option<MarksKey>) -> Arc<Self> {
        let marks = Arc::new(self);
        known().extend(key.map(|key| (key, Arc::downgrade(&marks))));
        marks
    }
}
