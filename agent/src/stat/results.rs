//! From readings to the figures that are printed: scaled, and averaged over runs.

use std::collections::BTreeMap;
use std::time::Duration;

use strum::IntoEnumIterator;

use super::counters::{Missed, Reading, Readings};
use crate::perf::abi::perf_event_attr;

/// An event as it is shown.
#[derive(Clone, Debug, Default)]
pub struct CountRow {
    pub name: String,
    pub unit: String,
    /// A count times this is in `unit`.
    pub scale: f64,
    /// Its value is a level, so an interval shows it whole.
    pub is_snapshot: bool,
    /// What it counts, for the figures derived from it.
    pub attr: Option<perf_event_attr>,
    /// Why it could not be opened.
    pub refusal: Option<String>,
}

/// A mean and its standard error, by Welford's method.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    count: u32,
    pub value: f64,
    squares: f64,
}

impl Mean {
    pub fn add(&mut self, sample: f64) {
        self.count += 1;
        let before = sample - self.value;
        self.value += before / f64::from(self.count);
        self.squares += before * (sample - self.value);
    }

    pub fn error(&self) -> Option<f64> {
        let count = f64::from(self.count);
        (self.count > 1).then(|| (self.squares / (count - 1.0) / count).sqrt())
    }

    /// The standard error as a percentage of the mean.
    pub fn spread(&self) -> Option<f64> {
        self.error().map(|error| if error == 0.0 { 0.0 } else { 100.0 * error / self.value })
    }
}

/// A figure that is derived from counts, such as instructions per cycle.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Figure {
    pub value: f64,
    pub unit: &'static str,
}

/// A row's result, on one CPU or on all.
pub struct CountLine<'a> {
    pub row: &'a CountRow,
    pub cpu: Option<u32>,
    /// The count scaled up to the whole time enabled, before the row's `scale`, or why there is none.
    pub count: Result<Mean, &'a str>,
    /// The mean reading of one run.
    pub reading: Reading,
    pub figure: Option<Figure>,
}

fn incomplete(reading: &Reading) -> Option<&'static str> {
    Missed::iter().find(|&cause| reading.missed[cause as usize] > 0).map(Missed::reason)
}

impl CountLine<'_> {
    /// Why its count may be short.
    pub fn incomplete(&self) -> Option<&'static str> {
        incomplete(&self.reading)
    }

    /// Returns the percentage of its time for which it had a hardware counter.
    pub fn share(&self) -> f64 {
        let Reading { enabled, running, .. } = self.reading;
        if running >= enabled { 100.0 } else { 100.0 * running as f64 / enabled as f64 }
    }
}

#[derive(Default)]
pub struct RunResults {
    cells: BTreeMap<(usize, Option<u32>), (Mean, Reading)>,
    /// The length of a run, in seconds.
    pub elapsed: Mean,
}

impl RunResults {
    pub fn runs(&self) -> u32 {
        self.elapsed.count
    }

    /// Adds a run.
    pub fn add(&mut self, readings: &Readings, elapsed: Duration) {
        self.elapsed.add(elapsed.as_secs_f64());
        for (key, &reading) in readings {
            let (mean, sum) = self.cells.entry(*key).or_default();
            *sum += reading;
            let Reading { value, enabled, running, .. } = reading;
            if running > 0 {
                let scaled =
                    u128::from(value) * u128::from(enabled.max(running)) / u128::from(running);
                mean.add(scaled as f64);
            } else if value > 0 {
                // The kernel keeps no times for the root cgroup.
                mean.add(value as f64);
            }
        }
    }

    pub fn lines<'a>(&self, rows: &'a [CountRow]) -> Vec<CountLine<'a>> {
        let mut lines = Vec::new();
        let runs = u64::from(self.runs());
        for (index, row) in rows.iter().enumerate() {
            let line = |cpu, count, reading| CountLine { row, cpu, count, reading, figure: None };
            if let Some(refusal) = &row.refusal {
                lines.push(line(None, Err(refusal.as_str()), Reading::default()));
                continue;
            }
            for (&(_, cpu), &(mean, sum)) in self.cells.range((index, None)..(index + 1, None)) {
                let is_pinned = row.attr.is_some_and(|attr| attr.pinned() == 1);
                let count = match sum {
                    _ if mean.count > 0 => Ok(mean),
                    _ if let Some(reason) = incomplete(&sum) => Err(reason),
                    Reading { enabled: 0, .. } if !is_pinned => Err("nothing in scope ran"),
                    _ => Err(
                        "it never got a counter: they were taken, or it ran on another kind of core",
                    ),
                };
                let (value, enabled, running) =
                    (sum.value / runs, sum.enabled / runs, sum.running / runs);
                lines.push(line(cpu, count, Reading { value, enabled, running, ..sum }));
            }
        }
        lines
    }
}

/// Adds up each row's CPUs.
pub fn over_cpus(readings: &Readings) -> Readings {
    let mut sums = Readings::new();
    for (&(row, _), &reading) in readings {
        *sums.entry((row, None)).or_default() += reading;
    }
    sums
}

/// Returns what was counted between two readings.
pub fn between(before: &Readings, now: &Readings, rows: &[CountRow]) -> Readings {
    let mut change = now.clone();
    for (key, reading) in &mut change {
        let before = before.get(key).copied().unwrap_or_default();
        if !rows[key.0].is_snapshot {
            reading.value = reading.value.saturating_sub(before.value);
        }
        reading.enabled = reading.enabled.saturating_sub(before.enabled);
        reading.running = reading.running.saturating_sub(before.running);
        reading.missed.iter_mut().zip(before.missed).for_each(|(now, before)| *now -= before);
    }
    change
}
