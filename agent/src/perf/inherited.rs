//! Opens inherited events on tasks that may be starting others meanwhile.
//!
//! A thread that starts during the opening may or may not inherit the events, and would report each
//! hit twice if it had and were given its own. So the opening stands only once every running thread
//! either was opened, or is known to descend from one that had been.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::task_records::{Birth, TaskRecords, Wake};
use super::{Event, Request, Target};

const ATTEMPTS: usize = 8;
/// How long doubtful threads are given to exit. Where many start, most are short-lived.
const DOUBT_TIMEOUT: Duration = Duration::from_millis(40);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Keeps a running thread's events on that thread while they are set up and enabled.
///
/// A switch between a thread and its child swaps their events if they have the same ones
/// (`perf_event_context_sched_out`). A child's copy that was made before a program was attached, or
/// that missed the enabling (`inherit_event`), could so become the parent's for good. An event that
/// is not inherited rules the swap out.
#[derive(Default)]
pub struct SwapGuard(Option<Event>);

impl SwapGuard {
    /// Lets the last thread go. A refusal is left for the real event to meet.
    pub fn hold(&mut self, target: &Target) {
        let request = Request::dummy("a guard against swaps").on(target.clone(), None);
        self.0 = super::call(&request, None).ok();
    }
}

/// Calls `open` on what `list` gives, and again if a task may have slipped through. `target` says
/// what each place is on. `open` must also enable the events, under a [`SwapGuard`].
pub fn open_on_all<Place, Opened, Error>(
    event: &str,
    list: impl Fn() -> Result<Vec<Place>, Error>,
    target: impl Fn(&Place) -> &Target,
    mut open: impl FnMut(&[Place]) -> Result<Opened, Error>,
) -> Result<Opened, Error> {
    let tids = |places: &[Place]| -> HashSet<u32> {
        let tid = |place| if let &Target::Task(tid) = target(place) { Some(tid) } else { None };
        places.iter().filter_map(tid).collect()
    };
    for _ in 1..ATTEMPTS {
        let places = list()?;
        let opened = open(&places)?;
        if covers_all_threads(&tids(&places), || Some(tids(&list().ok()?))) {
            return Ok(opened);
        }
    }
    log::warn!("threads kept starting while {event} was opened; one may be missed");
    open(&list()?)
}

fn covers_all_threads(opened: &HashSet<u32>, list: impl Fn() -> Option<HashSet<u32>>) -> bool {
    if opened.is_empty() || list().is_some_and(|running| running.is_subset(opened)) {
        return true;
    }
    // Only births are read, so the records need no clock. Watching them takes CAP_PERFMON.
    let Ok(mut records) = TaskRecords::open(None, Wake::Seldom, || 0) else { return false };
    records.births = Some(Vec::new());
    let began = Instant::now();
    while began.elapsed() < DOUBT_TIMEOUT {
        std::thread::sleep(POLL_INTERVAL);
        let Some(running) = list() else { return false };
        records.take();
        let births = records.births.get_or_insert_default();
        if running.is_subset(&covered(opened, births)) {
            return true;
        }
    }
    false
}

/// Returns the threads that surely have the events, given some of the births since those were opened.
/// `copy_process` inherits events long before it writes its record, so an opened thread's first
/// record may be of a child that came too early.
fn covered(opened: &HashSet<u32>, births: &mut [Birth]) -> HashSet<u32> {
    births.sort_by_key(|birth| birth.ts);
    let (mut covered, mut may_be_forking) = (opened.clone(), opened.clone());
    for birth in births {
        if !may_be_forking.remove(&birth.parent) && covered.contains(&birth.parent) {
            covered.insert(birth.tid);
        }
    }
    covered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_child_and_its_descendants_are_in_doubt() {
        let births = [(4, 3, 5), (1, 1, 2), (2, 1, 3), (3, 2, 4), (5, 9, 6)];
        let mut births = births.map(|(ts, parent, tid)| Birth { ts, parent, tid });
        assert_eq!(covered(&[1].into(), &mut births), [1, 3, 5].into());
    }

    #[test]
    fn a_task_that_appears_meanwhile_and_stays_is_opened_too() {
        // No real task has these ids, so no birth can account for the second.
        let tasks = std::cell::RefCell::new(vec![Target::Task(u32::MAX)]);
        let open = |places: &[Target]| {
            *tasks.borrow_mut() = vec![Target::Task(u32::MAX), Target::Task(u32::MAX - 1)];
            Ok::<_, ()>(places.len())
        };
        assert_eq!(open_on_all("test", || Ok(tasks.borrow().clone()), |it| it, open), Ok(2));
    }
}
