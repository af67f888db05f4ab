//! Checks a trace line by line, without keeping it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tripline_tests::Sequences;
use tripline_tests::lseek::{EVENT, WATCH};

#[derive(Default)]
pub struct Audit {
    latest: u64,
    seen: BTreeMap<String, Seen>,
    summary: Option<Summary>,
}

#[derive(Default)]
struct Seen {
    lines: u64,
    sequences: Sequences,
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    ts: Option<u64>,
    event: Option<&'a str>,
    tid: Option<i64>,
    from: Option<u64>,
    #[serde(default)]
    fields: Fields,
}

#[derive(Default, Deserialize)]
struct Fields {
    offset: Option<u64>,
    new: Option<u64>,
}

#[derive(Deserialize)]
struct Summary {
    late: u64,
    events: BTreeMap<String, EventCounts>,
}

#[derive(Debug, Deserialize)]
struct EventCounts {
    hits: u64,
    emitted: u64,
    lost: BTreeMap<String, u64>,
}

impl Audit {
    pub fn line(&mut self, text: &[u8]) -> Result<()> {
        let line: Line = serde_json::from_slice(text)?;
        if line.r#type == "summary" {
            self.summary = Some(serde_json::from_slice(text)?);
        }
        let (Some(ts), Some(event)) = (line.ts, line.event) else { return Ok(()) };
        ensure!(ts >= self.latest, "out of order, after {}", self.latest);
        self.latest = ts;
        let seen = match self.seen.get_mut(event) {
            Some(seen) => seen,
            None => self.seen.entry(event.to_owned()).or_default(),
        };
        if let Some(from) = line.from {
            seen.sequences.gap(from..=ts);
            return Ok(());
        }
        seen.lines += 1;
        if let Some(number) = line.fields.offset.or(line.fields.new.map(|word| word - 1)) {
            seen.sequences.event(line.tid.context("no thread")?, number, ts);
        }
        Ok(())
    }

    /// Compares the counts with the lines, and with the calls and writes that were made.
    pub fn finish(self, calls: u64, writes: u64) -> Result<String> {
        let Summary { late, events } = self.summary.context("no summary")?;
        ensure!(late == 0, "{late} events were late");
        for (name, made) in [(EVENT, calls), (WATCH, writes)] {
            ensure!(events[name].hits == made, "{made} of {name} were made: {:?}", events[name]);
        }
        let (mut hits, mut emitted) = (0, 0);
        for (name, counts) in &events {
            let seen = self.seen.get(name).with_context(|| format!("no {name}"))?;
            let lost: u64 = counts.lost.values().sum();
            ensure!(counts.hits == counts.emitted + lost, "{name} does not balance: {counts:?}");
            ensure!(counts.emitted == seen.lines, "{} lines of {name}: {counts:?}", seen.lines);
            let missing = seen.sequences.assert_gaps_marked();
            ensure!(missing <= lost, "{missing} of {name} are missing: {counts:?}");
            (hits, emitted) = (hits + counts.hits, emitted + counts.emitted);
        }
        let lost = hits - emitted;
        Ok(format!(
            "{hits} hits: {emitted} emitted in order, {lost} counted as lost in marked gaps"
        ))
    }
}
