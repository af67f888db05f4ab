//! Puts back in the stream the starts that the kernel held under `--min`: those whose spans proved
//! long enough, and those whose threads have gone.

use std::collections::HashMap;
use std::sync::Arc;

use tripline_common::record::{Header, meta, section};
use tripline_stream::model::record::{Record, RecordWriter, Records};
use tripline_stream::model::stream::Block;

use super::LiveState;

/// How often the kernel's table is searched while threads exit, in nanoseconds. The pairer
/// remembers an exit for longer, which covers the starts that are read when the capture ends.
const SEARCH_INTERVAL: u64 = 1_000_000_000;

pub struct HeldStarts {
    live: Arc<LiveState>,
    /// By event: whether its thread's exit leaves its span open.
    dies_with_thread: Vec<bool>,
    /// The departures since the last search, by id and by whether each is an exec.
    departures: HashMap<(u32, bool), Header>,
    search_due: u64,
}

impl HeldStarts {
    pub fn new(live: Arc<LiveState>, dies_with_thread: Vec<bool>) -> Self {
        Self { live, dies_with_thread, departures: HashMap::new(), search_due: u64::MAX }
    }

    /// Each start comes just before its end, with its own time. Only the pairer reads it.
    pub fn apply(&mut self, block: Block) -> Block {
        let (mut out, mut latest) = (Vec::with_capacity(block.records.len()), 0);
        for record in block.records() {
            let header = record.header;
            latest = header.ts.max(latest);
            if header.event == meta::DEPARTURE {
                let is_exec = record.payload() == [1];
                self.departures
                    .insert((if is_exec { header.pid } else { header.tid }, is_exec), header);
                self.search_due = self.search_due.min(header.ts + SEARCH_INTERVAL);
            }
            let Some(start) = record.section(section::HELD_START, 0) else {
                out.extend_from_slice(record.bytes);
                continue;
            };
            out.extend_from_slice(start.data);
            let mut end = RecordWriter::new(&mut out, header, record.payload());
            let others = record.sections().filter(|section| section.kind != section::HELD_START);
            others.for_each(|section| _ = end.section(section));
        }
        if latest >= self.search_due {
            self.add_abandoned(&mut out);
        }
        Block { records: out.into(), ..block }
    }

    /// Takes from the kernel each start whose thread has gone, and repeats that departure after it.
    fn add_abandoned(&mut self, out: &mut Vec<u8>) {
        let departures = std::mem::take(&mut self.departures);
        self.search_due = u64::MAX;
        let departure = |start: &Record| {
            let Header { event, tid, pid, ts, .. } = start.header;
            self.dies_with_thread.get(meta::catalog_index(event))?.then_some(())?;
            let found =
                [(tid, false), (pid, true)].map(|key| Some((*departures.get(&key)?, key.1)));
            found
                .into_iter()
                .flatten()
                .filter(|(left, _)| left.ts >= ts)
                .min_by_key(|(left, _)| left.ts)
        };
        let Some(table) = &self.live.open_spans else { return };
        let taken = table.take_held(|start| departure(start).is_some()).unwrap_or_else(|error| {
            log::error!("cannot read the spans that are still open: {error}");
            Vec::new()
        });
        for start in Records::new(&taken) {
            out.extend_from_slice(start.bytes);
            if let Some((header, is_exec)) = departure(&start) {
                RecordWriter::new(out, header, &[is_exec.into()]);
            }
        }
    }
}
