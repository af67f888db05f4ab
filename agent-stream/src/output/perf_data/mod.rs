//! A `perf.data` file, in the form that perf writes to a pipe: it needs no seeking, and perf reads
//! it from a file as well.

mod entry;
mod opening;
mod side_band;

use std::io::{self, Write};

use perf_event_open_sys::bindings as abi;
use tripline_common::record::Header;
use zerocopy::IntoBytes;

use self::entry::TracepointEntry;
use self::side_band::{SideBand, put_timed};
use super::lines::{LayoutSink, RecordLayout};
use super::weight::Weights;
use crate::decode::stack;
use crate::loss::{Cause, Gap, Summary};
use crate::model::catalog::{Catalog, EventKind};
use crate::model::record::Record;
use crate::model::span::{Span, Unfinished};
use crate::model::stream::{Block, Sink};
use crate::perf_format::record;

/// With the largest entry, this many keep a sample within the 64 KiB that its size can express.
const MAX_CHAIN: usize = 2000;
const MAX_STRING_LEN: usize = 4095;

pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    let events = catalog.events.iter().zip(1..).map(|(event, id)| ExportedEvent {
        id: id.into(),
        entry: TracepointEntry::of(event, u16::MAX - id, &catalog.arch),
        has_stacks: catalog.stacks || event.kind == EventKind::Breakpoint,
    });
    let weights = Weights::new(catalog);
    let (catalog, events) = (catalog.clone(), events.collect());
    let (chain, scratch) = (Vec::new(), Vec::new());
    LayoutSink::new(
        PerfData { catalog, weights, events, side_band: SideBand::default(), chain, scratch },
        out,
    )
}

struct ExportedEvent {
    id: u64,
    /// A sampled event has no entry.
    entry: Option<TracepointEntry>,
    has_stacks: bool,
}

impl ExportedEvent {
    fn sample_type(&self) -> u64 {
        let always = abi::PERF_SAMPLE_IDENTIFIER
            | abi::PERF_SAMPLE_IP
            | abi::PERF_SAMPLE_TID
            | abi::PERF_SAMPLE_TIME
            | abi::PERF_SAMPLE_CPU
            | abi::PERF_SAMPLE_PERIOD;
        let chain = if self.has_stacks { abi::PERF_SAMPLE_CALLCHAIN } else { 0 };
        let raw = if self.entry.is_some() { abi::PERF_SAMPLE_RAW } else { 0 };
        (always | chain | raw).into()
    }
}

struct PerfData {
    catalog: Catalog,
    weights: Weights,
    events: Vec<ExportedEvent>,
    side_band: SideBand,
    chain: Vec<u64>,
    scratch: Vec<u8>,
}

fn put_record(out: &mut Vec<u8>, kind: u32, misc: u32, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([kind, misc].as_bytes());
    write(out);
    let size = (out.len() - start).next_multiple_of(8);
    out.resize(start + size, 0);
    out[start + 6..][..2].copy_from_slice(&(size as u16).to_le_bytes());
}

/// Appends a string with a NUL, padded to 8 bytes.
fn put_string(out: &mut Vec<u8>, text: &[u8]) {
    let text = &text[..text.len().min(MAX_STRING_LEN)];
    out.extend(text);
    out.extend(&[0; 8][text.len() % 8..]);
}

impl RecordLayout for PerfData {
    fn opening(&mut self, out: &mut Vec<u8>) {
        opening::put(out, &self.catalog, &self.events);
    }

    /// perf holds samples in memory until rounds end.
    fn heading(&mut self, out: &mut Vec<u8>, _: &Block) {
        put_record(out, record::FINISHED_ROUND, 0, |_| {});
    }

    fn event(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block) {
        let (header, event) = (&record.header, &self.events[usize::from(record.header.event)]);
        self.side_band.name(out, record, event.id);

        self.chain.clear();
        let frames = stack::frames(record).into_iter().flatten();
        let frames =
            frames.filter_map(|index| block.frames.get(index)).filter(|frame| !frame.inlined);
        let mut in_kernel = None;
        for frame in frames {
            self.side_band.frame(out, (header, event.id), frame);
            if in_kernel.replace(frame.kernel) != Some(frame.kernel) {
                let context =
                    if frame.kernel { abi::PERF_CONTEXT_KERNEL } else { abi::PERF_CONTEXT_USER };
                self.chain.push(context);
            }
            self.chain.push(frame.ip);
        }
        self.chain.truncate(MAX_CHAIN);
        let (mode, ip) = match self.chain[..] {
            [abi::PERF_CONTEXT_USER, ip, ..] => (abi::PERF_RECORD_MISC_USER, ip),
            _ => (abi::PERF_RECORD_MISC_KERNEL, self.chain.get(1).copied().unwrap_or(0)),
        };
        let period = self.weights.of(record);

        put_record(out, abi::PERF_RECORD_SAMPLE, mode, |out| {
            out.extend([event.id, ip].as_bytes());
            out.extend([header.pid, header.tid].as_bytes());
            out.extend([header.ts, header.cpu.into(), period].as_bytes());
            if event.has_stacks {
                out.extend((self.chain.len() as u64).to_le_bytes());
                out.extend(self.chain.as_bytes());
            }
            if let Some(entry) = &event.entry {
                let start = out.len();
                out.extend([0; 4]);
                entry.put(out, record, &mut self.scratch);
                let len = (out.len() - start).next_multiple_of(8) - 4;
                out[start..][..4].copy_from_slice(&(len as u32).to_le_bytes());
            }
        });
    }

    fn span(&mut self, _: &mut Vec<u8>, _: &Record, _: &Span, _: &Block) {}

    fn unfinished(&mut self, _: &mut Vec<u8>, _: &Record, _: &Unfinished, _: &Block) {}

    /// perf can only say that so many were lost, not that some may have been.
    fn gap(&mut self, out: &mut Vec<u8>, gap: &Gap) {
        let Some(count) = gap.count.filter(|_| gap.cause != Cause::Skipped) else { return };
        let header = Header { ts: gap.ts, cpu: gap.cpu.unwrap_or(0), ..Header::default() };
        let id = self.events[usize::from(gap.event)].id;
        put_timed(out, (abi::PERF_RECORD_LOST, 0), (&header, id), |out| {
            out.extend([id, count].as_bytes());
        });
    }

    fn closing(&mut self, _: &mut Vec<u8>, _: &Summary) {}
}
