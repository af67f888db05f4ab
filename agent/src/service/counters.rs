//! A capture's `counter`s, added up across the lives of its unit.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::count::Readings;
use crate::count::tally::{self, Row};
use crate::counting::{Counting, Lookout};
use crate::host::pmu::Pmus;
use crate::host::starts::Starts;
use crate::host::{cgroup_path, unit};
use crate::model::scope::{Scope, Tasks};
use crate::model::spec::{EventSpec, Selection};
use crate::options::EventArgs;
use crate::sys::readiness::readable;

pub struct Counters {
    events: EventArgs,
    scope: Scope,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Counting,
    /// The unit's cgroup that they count in.
    cgroup: Option<PathBuf>,
    last: Readings,
    totals: Vec<f64>,
}

impl Counters {
    pub fn open(lists: &[Vec<EventSpec>], scope: &Scope) -> Result<Self> {
        let selection = |list: &Vec<_>| Selection { events: list.clone(), ..Selection::default() };
        let events =
            EventArgs { selections: lists.iter().map(selection).collect(), ..EventArgs::default() };
        let this = Self { events, scope: scope.clone(), state: Mutex::default() };
        // For a unit, which need not be running, this only shows that they can be opened.
        this.open_in(scope.tasks.clone(), scope.unit.is_none())?;
        this.move_to_unit()?;
        Ok(this)
    }

    fn state(&self) -> MutexGuard<'_, State> {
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
        let starts = Starts::of_unit(name).context(FAILURE)?;
        loop {
            self.move_to_unit()?;
            while starts.take().context(FAILURE)?.is_none() {
                readable(&starts.inotify).await;
            }
        }
    }

    /// Does nothing unless the unit has a new cgroup.
    fn move_to_unit(&self) -> Result<()> {
        let Some(cgroup) = self.scope.unit.as_deref().and_then(unit::cgroup) else { return Ok(()) };
        if self.state().cgroup.as_ref() == Some(&cgroup) {
            return Ok(self.state().open.counters.revive().map(drop)?);
        }
        let id = cgroup_path::id(&cgroup);
        match self.open_in(Tasks::Cgroup(cgroup.clone()), true) {
            Ok(()) => self.state().cgroup = Some(cgroup),
            Err(error) if id.is_some() && cgroup_path::id(&cgroup) == id => return Err(error),
            // The unit has stopped meanwhile.
            Err(_) => {}
        }
        Ok(())
    }

    /// Resumes wherever the kernel has ended them, as on a CPU that comes online, for as long as it is polled.
    pub async fn follow_cpus(&self, heartbeat: Duration) -> Result<()> {
        let mut lookout = Lookout::new(&self.state().open, &self.scope, heartbeat);
        loop {
            lookout.tend(&mut self.state().open, false)?;
            lookout.next().await;
        }
    }

    /// Each row with its value, in the row's unit.
    pub fn read(&self) -> Result<Vec<(Row, f64)>> {
        let state = &mut *self.state();
        state.add_up()?;
        Ok(state
            .open
            .rows
            .iter()
            .zip(&state.totals)
            .map(|(row, it)| (row.clone(), it * row.scale))
            .collect())
    }
}

impl State {
    /// Each interval is scaled by itself: scaling the whole could make a total fall.
    fn add_up(&mut self) -> Result<()> {
        let now = self.open.counters.read()?;
        let levels = self.open.rows.iter().zip(&mut self.totals).filter(|(row, _)| row.is_snapshot);
        levels.for_each(|(_, total)| *total = 0.0);
        for ((row, _), change) in tally::between(&self.last, &now, &self.open.rows) {
            let share = change.enabled as f64 / change.running as f64;
            self.totals[row] +=
                change.value as f64 * if share.is_finite() { share.max(1.0) } else { 1.0 };
        }
        self.last = now;
        Ok(())
    }
}
