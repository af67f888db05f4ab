//! Reads what `perf record` wrote, as batches of our own records for the merger.

mod events;
mod metadata;
mod records;
mod sample;
mod tasks;

use std::io;

use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;
use tripline_common::record::Header;

use self::events::Describe;
use self::metadata::PerfMetadata;
use self::records::{RawRecord, RawRecords};
use self::sample::UNKNOWN;
pub use self::tasks::{MemoryChange, TaskNames};
use super::{Error, Input};
use crate::loss::{Cause, Gap};
use crate::model::catalog::Catalog;
use crate::model::record as model;
use crate::model::record::RecordWriter;
use crate::perf_format::record;

/// Side-band records go through the merger under this event number plus their own type, with
/// perf's `misc` bits in place of a uid.
const SIDE_BAND: u16 = 0xffe0;
const BATCH_LEN: usize = 256 << 10;
/// Each step back in time can cost the merger a lane. A batch with more is sorted first.
const MAX_STEPS_BACK: usize = 16;
/// This `misc` bit of `LOST_SAMPLES` says that perf's own filter dropped the samples.
const FILTERED: u16 = 1 << 15;

/// Why a batch ended.
pub enum BatchEnd {
    Full,
    /// perf had drained every ring. By its own rule, all that is older than the newest record of
    /// the round before has now been read; the merger marks what proves that wrong.
    Round {
        watermark: u64,
        held_by: u32,
    },
    End,
}

pub struct PerfFile {
    pub catalog: Catalog,
    records: RawRecords,
    converter: Converter,
}

#[derive(Default)]
struct Converter {
    metadata: PerfMetadata,
    numbers: Vec<Option<u16>>,
    native: bool,
    /// The latest time on each CPU.
    latest: HashMap<u32, u64>,
    /// The time and CPU of the newest record: so far, and one and two rounds ago.
    newest: [(u64, u32); 3],
    /// When each throttled id was stopped, and its event.
    throttled: HashMap<u64, (u64, u16)>,
    lost: HashMap<u16, u64>,
    /// The sum of the `LOST` records, whose gaps are marked.
    marked: u64,
    steps_back: usize,
    previous_ts: u64,
    malformed: u64,
}

impl PerfFile {
    pub fn open(input: Input, describe: Describe) -> Result<Self, Error> {
        let (metadata, records) = PerfMetadata::read(input)?;
        let (catalog, numbers) = events::catalog(&metadata, describe)?;
        let native = catalog.arch == std::env::consts::ARCH;
        let converter = Converter { metadata, numbers, native, ..Converter::default() };
        Ok(Self { catalog, records, converter })
    }

    pub fn input(&self) -> &Input {
        &self.records.input
    }

    pub fn wall_offset(&self) -> i64 {
        self.converter.metadata.wall_offset
    }

    pub fn tasks(&self) -> TaskNames {
        TaskNames::new(self.converter.metadata.build_ids.clone())
    }

    pub fn copies_stacks(&self) -> bool {
        self.converter.metadata.attributes.iter().any(|attribute| attribute.copies_stacks())
    }

    /// For each event, whether its address is that of the instruction after the cause.
    pub fn fires_after(&self) -> Vec<bool> {
        let attributes =
            self.converter.metadata.attributes.iter().filter(|attribute| !attribute.is_dummy());
        attributes
            .map(|attribute| attribute.is_data_watchpoint() && self.catalog.arch == "x86_64")
            .collect()
    }

    /// How many samples an event lost, if the file says so. Known at its end.
    pub fn lost(&self, event: u16) -> Option<u64> {
        self.converter.lost.get(&event).copied()
    }

    pub fn faults(&self) -> impl Iterator<Item = String> {
        let count = self.converter.malformed;
        let malformed = (count > 0).then(|| format!("{count} of its records are damaged"));
        malformed.into_iter().chain(self.records.fault.clone())
    }

    pub fn read_batch(&mut self, out: &mut Vec<u8>) -> io::Result<BatchEnd> {
        out.clear();
        let until = loop {
            match self.records.next()? {
                None => {
                    self.converter.end_throttling(out);
                    break BatchEnd::End;
                }
                Some(RawRecord { kind: record::FINISHED_ROUND, .. }) => {
                    let [newest, (watermark, held_by), _] = self.converter.newest;
                    self.converter.newest = [newest, newest, (watermark, held_by)];
                    break BatchEnd::Round { watermark, held_by };
                }
                Some(raw) => {
                    let converted = self.converter.convert(raw, self.catalog.events.len(), out);
                    self.converter.malformed += u64::from(converted.is_none());
                }
            }
            if out.len() >= BATCH_LEN {
                break BatchEnd::Full;
            }
        };
        // `perf record --overwrite` writes each ring from its newest record to its oldest.
        if std::mem::take(&mut self.converter.steps_back) > MAX_STEPS_BACK {
            let mut records: Vec<_> = model::Records::new(out).collect();
            records.sort_by_key(|record| record.header.ts);
            *out = records.iter().map(|record| record.bytes).collect::<Vec<_>>().concat();
        }
        Ok(until)
    }
}

impl Converter {
    /// An event that was still throttled when its task or the capture ended has no `UNTHROTTLE`.
    fn end_throttling(&mut self, out: &mut Vec<u8>) {
        let (ts, _) = self.newest[0];
        let mut throttled = Vec::from_iter(self.throttled.drain().map(|(_, stopped)| stopped));
        throttled.sort_unstable();
        for (from, event) in throttled {
            Gap { from: from.min(ts), ts, cpu: None, event, count: None, cause: Cause::Throttled }
                .write(out);
        }
    }

    fn convert(&mut self, raw: RawRecord, events: usize, out: &mut Vec<u8>) -> Option<()> {
        if raw.kind >= record::ATTR {
            return Some(());
        }
        let PerfMetadata { attributes, ids, .. } = &self.metadata;
        // What perf made up itself, such as the mappings at the start, has the id 0.
        let position = match attributes[0].id(&raw).filter(|&id| attributes.len() > 1 && id != 0) {
            Some(id) if raw.kind == abi::PERF_RECORD_SAMPLE => *ids.get(&id)?,
            id => id.and_then(|id| ids.get(&id).copied()).unwrap_or(0),
        };
        let (ts, cpu) = if raw.kind == abi::PERF_RECORD_SAMPLE {
            attributes[position].convert(raw, self.numbers[position]?, self.native, out)?
        } else {
            let (ts, cpu) = attributes[position].trailer(raw.body.0).unwrap_or((0, UNKNOWN));
            self.side_band(raw, self.numbers[position], (ts, cpu), events, out)?;
            (ts, cpu)
        };
        self.steps_back += usize::from(ts < std::mem::replace(&mut self.previous_ts, ts));
        self.newest[0] = self.newest[0].max((ts, cpu));
        if ts != 0 {
            self.latest.insert(cpu, ts);
        }
        Some(())
    }

    fn side_band(
        &mut self,
        mut raw: RawRecord,
        event: Option<u16>,
        (ts, cpu): (u64, u32),
        events: usize,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let mark = |from: u64, event, count, cause, out: &mut Vec<u8>| {
            let cpu = Some(cpu).filter(|&cpu| cpu != UNKNOWN);
            let gap = Gap { from: from.min(ts), ts, cpu, event, count, cause };
            gap.write_ahead(out);
            gap.write(out);
        };
        match (raw.kind, event) {
            (abi::PERF_RECORD_COMM | abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT, _)
            | (abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2, _) => {
                let (event, uid) = (SIDE_BAND + raw.kind as u16, raw.misc.into());
                RecordWriter::new(
                    out,
                    Header { ts, event, uid, cpu, ..Header::default() },
                    raw.body.0,
                );
            }
            // The count is the ring's, and all events share that. Without a CPU to tell the ring
            // by, all that is known is that the loss began after the latest watermark.
            (abi::PERF_RECORD_LOST, _) => {
                let [_, count] = raw.body.words()?;
                self.marked = self.marked.saturating_add(count);
                let from = self.latest.get(&cpu).filter(|_| cpu != UNKNOWN);
                let from = from.copied().unwrap_or(self.newest[2].0);
                for event in 0..events as u16 {
                    mark(from, event, (events == 1).then_some(count), Cause::RingFull, out);
                }
            }
            (abi::PERF_RECORD_LOST_SAMPLES, Some(event)) if raw.misc & FILTERED == 0 => {
                let (total, count) = (self.lost.entry(event).or_default(), raw.body.u64()?);
                *total = total.saturating_add(count);
                // A ring that stays full to the end has no room for its `LOST` record.
                if count > self.marked {
                    let (ts, _) = self.newest[0];
                    let from = self.latest.values().copied().min().unwrap_or(ts);
                    let gap =
                        Gap { from, ts, cpu: None, event, count: None, cause: Cause::RingFull };
                    gap.write(out);
                }
                self.marked = self.marked.saturating_sub(count);
            }
            (abi::PERF_RECORD_THROTTLE, Some(event)) => {
                self.throttled.insert(raw.body.words::<3>()?[2], (ts, event));
            }
            (abi::PERF_RECORD_UNTHROTTLE, Some(event)) => {
                let from = self
                    .throttled
                    .remove(&raw.body.words::<3>()?[2])
                    .map_or(ts, |stopped| stopped.0);
                mark(from, event, None, Cause::Throttled, out);
            }
            _ => {}
        }
        Some(())
    }
}
