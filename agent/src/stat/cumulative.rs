//! The `counter`s of a capture in the service, added up across the restarts of its unit.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result};

use super::counters::{Missed, Readings};
use super::counting::Counting;
use super::monitor::CounterMonitor;
use super::results;
use super::results::CountRow;
use crate::host::cgroup;
use crate::host::cgroup::monitor::CgroupMonitor;
use crate::host::cgroup::unit;
use crate::host::kernel::pmu::Pmus;
use crate::options::EventArgs;
use crate::spec::event::{EventSpec, Selection};
use crate::spec::scope::{Scope, Tasks};
use crate::sys::readiness::readable;

pub struct CumulativeCounters {
    events: EventArgs,
    scope: Scope,
    state: Mutex<Totals>,
}

#[derive(Default)]
struct Totals {
    open: Counting,
    /// The unit's cgroup that they count in.
    cgroup: Option<PathBuf>,
    last: Readings,
    totals: Vec<f64>,
    /// How often the counters have missed something.
    gaps: u64,
}

impl CumulativeCounters {
    pub fn open(lists: &[Vec<EventSpec>], scope: &Scope) -> Result<Self> {
        let selection = |list: &Vec<_>| Selection { events: list.clone(), ..Selection::default() };
        let events =
            EventArgs { selections: lists.iter().map(selection).collect(), ..EventArgs::default() };
        let this = Self { events, scope: scope.clone(), state: Mutex::default() };
        // For a unit, which need not be running, this only shows that they can be opened.
        this.open_in(scope.tasks.clone(), scope.unit.is_none())?;
        this.move_to_unit(false)?;
        Ok(this)
    }

    fn state(&self) -> MutexGuard<'_, Totals> {
        self.state.lock().expect("nothing panics while it reads counters")
    }

    fn open_in(&self, tasks: Tasks, keep: bool) -> Result<()> {
        let scope = Scope { tasks, ..self.scope.clone() };
        let mut counting = Counting::open(&self.events, &scope, &Pmus::host())?;
        if let Some((_, error)) = counting.failures.pop_first() {
            return Err(error);
        }
        match keep {
            true => counting.counters.enable()?,
            false => counting.counters = Default::default(),
        }
        let state = &mut *self.state();
        state.add_up()?;
        state.totals.resize(counting.rows.len(), 0.0);
        (state.open, state.last) = (counting, Readings::new());
        Ok(())
    }

    /// Moves to each new cgroup of the unit, for as long as it is polled.
    pub async fn follow_unit(&self) -> Result<()> {
        const FAILURE: &str = "cannot watch the cgroups for the unit's starts";
        let Some(name) = &self.scope.unit else { return std::future::pending().await };
        let cgroups = CgroupMonitor::of_unit(name).context(FAILURE)?;
        let mut uncounted = 0;
        loop {
            let has_moved = self.move_to_unit(true)?;
            // A cgroup that was announced and never counted in has come and gone.
            uncounted -= i64::from(has_moved);
            if uncounted > 0 {
                self.state().miss_cgroup();
            }
            uncounted = if has_moved { uncounted.clamp(-1, 0) } else { 0 };
            uncounted += loop {
                match cgroups.take().context(FAILURE)? {
                    Some(made) => break i64::from(made),
                    None => readable(&cgroups.inotify).await,
                }
            };
        }
    }

    /// Tells whether the unit has a new cgroup. What ran there before is a gap if they `were_running`.
    fn move_to_unit(&self, were_running: bool) -> Result<bool> {
        let Some(cgroup) = self.scope.unit.as_deref().and_then(unit::cgroup) else {
            return Ok(false);
        };
        if self.state().cgroup.as_ref() == Some(&cgroup) {
            return Ok(self.state().open.counters.revive()?);
        }
        let id = cgroup::id(&cgroup);
        match self.open_in(Tasks::Cgroup(cgroup.clone()), true) {
            Ok(()) => {}
            Err(error) if id.is_some() && cgroup::id(&cgroup) == id => return Err(error),
            // The unit has stopped meanwhile.
            Err(_) => return Ok(false),
        }
        if were_running && cgroup::may_have_run(&cgroup) {
            self.state().miss_cgroup();
        }
        self.state().cgroup = Some(cgroup);
        Ok(true)
    }

    /// Reopens the counters that the kernel ends, as at CPU hotplug, for as long as it is polled.
    pub async fn follow_cpus(&self, heartbeat: Duration) -> Result<()> {
        let mut monitor = CounterMonitor::new(&self.state().open, &self.scope, heartbeat);
        loop {
            monitor.poll(&mut self.state().open, false)?;
            monitor.next().await;
        }
    }

    pub fn gaps(&self) -> u64 {
        let state = &mut *self.state();
        // A failure is the next reading's to report.
        let _ = state.add_up();
        state.gaps
    }

    /// Returns each row with its value, in the row's unit.
    pub fn read(&self) -> Result<Vec<(CountRow, f64)>> {
        let state = &mut *self.state();
        state.add_up()?;
        Ok(state
            .open
            .rows
            .iter()
            .zip(&state.totals)
            .map(|(row, total)| (row.clone(), total * row.scale))
            .collect())
    }
}

impl Totals {
    fn miss_cgroup(&mut self) {
        match self.open.counters.is_empty() {
            // Nothing is open that could carry the mark.
            true => self.gaps += 1,
            false => self.open.counters.mark(Missed::Cgroup, |_| true),
        }
    }

    /// Each interval is scaled by itself: scaling the whole could make a total fall.
    fn add_up(&mut self) -> Result<()> {
        let now = self.open.counters.read()?;
        let levels = self.open.rows.iter().zip(&mut self.totals).filter(|(row, _)| row.is_snapshot);
        levels.for_each(|(_, total)| *total = 0.0);
        let mut gaps = 0;
        for ((row, _), change) in results::between(&self.last, &now, &self.open.rows) {
            gaps = change.missed.iter().sum::<u64>().max(gaps);
            let share = change.enabled as f64 / change.running as f64;
            self.totals[row] +=
                change.value as f64 * if share.is_finite() { share.max(1.0) } else { 1.0 };
        }
        (self.last, self.gaps) = (now, self.gaps + gaps);
        Ok(())
    }
}
