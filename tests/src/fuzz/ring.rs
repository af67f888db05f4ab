//! Records as a ring has them, which take the way of a live capture.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use tripline::enrich::paths::Paths;
use tripline::enrich::reread::Reread;
use tripline::stacks::{History, KernelSymbols, StackResolver};
use tripline_common::record::{Header, meta, section};
use tripline_stream::decode::scrub::Scrubber;
use tripline_stream::loss::{LossAccount, Summary};
use tripline_stream::merge::{Flush, Merger};
use tripline_stream::model::catalog::{Place, TRACEPOINT_PREFIX};
use tripline_stream::model::record::{Record, RecordWriter, Records};
use tripline_stream::model::stream::{Block, Mapped, Sink};

use super::files::SAMPLE;
use super::outputs;

struct End(Sender<Block>);

impl Sink for End {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.0.send(block.clone()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        Ok(())
    }
}

/// Event numbers, frame numbers and counts of losses are the agent's own, and no traced program can choose them.
fn could_come_from_a_program(record: &Record) -> bool {
    let is_known = |event: u16| usize::from(event) < SAMPLE.0.events.len();
    let gap = record.gap().or(record.gap_ahead());
    (is_known(gap.map_or(record.header.event, |it| it.event))
        || record.header.event == meta::REREAD)
        && gap.is_none_or(|it| it.count < Some(1 << 32))
        && record.sections().all(|it| it.kind != section::FRAMES)
}

/// The kernel puts each dynamic field after the fixed ones, and after the one before it. In any
/// other entry, no byte can be called stale.
fn has_separate_fields(record: Record) -> bool {
    let Some(event) = SAMPLE.0.events.get(usize::from(record.header.event)) else { return true };
    let mut end = TRACEPOINT_PREFIX + Scrubber::new(event).fixed_len().unwrap_or(0);
    event.fields.iter().all(|field| {
        let Place::DataLoc { offset } = field.place else { return true };
        let word = record.payload().get(offset.into()..).and_then(<[u8]>::first_chunk);
        let locator = word.map_or(0, |it| u32::from_le_bytes(*it) as usize);
        let (start, len) = (locator & 0xffff, locator >> 16);
        start >= std::mem::replace(&mut end, start + len)
    })
}

/// With zeroes for its padding, its holes and whatever follows a NUL.
fn cleaned(record: Record) -> Vec<u8> {
    let header = Header { comm: record.padded_comm(), ..record.header };
    let (mut bytes, mut scratch) = (Vec::new(), Vec::new());
    let scrubber =
        SAMPLE.0.events.get(usize::from(header.event)).map(Scrubber::new).unwrap_or_default();
    let mut writer =
        RecordWriter::new(&mut bytes, header, scrubber.scrub(record.payload(), &mut scratch));
    record.sections().for_each(|section| _ = writer.section(section));
    bytes
}

fn outputs_of(records: &[u8]) -> Vec<Vec<u8>> {
    let ((end, blocks), catalog) = (mpsc::channel(), &SAMPLE.0);
    let account = || Arc::new(LossAccount::new(catalog.events.len(), |_| Default::default()));
    let kernel = KernelSymbols::Recorded { table: Default::default(), shift: 0 };
    let mut stacks = StackResolver::new(History::new(true), kernel, Vec::new(), true);
    let next =
        Box::new(Mapped { change: move |block| stacks.apply(block), next: Box::new(End(end)) });
    let next = Box::new(Paths::new(&[], Default::default(), account(), next));
    let mut stages = Reread::new(vec![None; catalog.events.len()], account(), next);

    let mut merger = Merger::new(usize::MAX, 0);
    merger.push(0, records);
    merger.flush(Flush::Final, |records| {
        assert!(Records::new(&records).is_sorted_by_key(|it| it.header.ts));
        stages.write(&Block { records, wall_offset: 1, frames: Vec::new() }).unwrap();
    });
    stages.finish(&Summary::default()).unwrap();
    let blocks = Vec::from_iter(blocks.try_iter());
    let mut outputs = outputs::check_all(catalog, &blocks);
    outputs.push(outputs::check_recording(catalog, &blocks));
    outputs
}

/// No output may depend on a byte that the kernel leaves stale.
pub fn ring(input: &[u8]) -> bool {
    let records = Records::new(input);
    if !records.clone().all(|it| could_come_from_a_program(&it)) {
        return false;
    }
    let (whole, malformed) = input.split_at(records.clone().map(|it| it.bytes.len()).sum());
    Merger::new(usize::MAX, 0).push(0, malformed);
    if !records.clone().all(has_separate_fields) {
        outputs_of(whole);
        return false;
    }
    let clean: Vec<_> = records.flat_map(cleaned).collect();
    for (position, (ours, clean)) in
        outputs_of(whole).into_iter().zip(outputs_of(&clean)).enumerate()
    {
        assert!(
            ours == clean,
            "output {position}:\n{}\n{}",
            ours.escape_ascii(),
            clean.escape_ascii()
        );
    }
    !clean.is_empty()
}

/// Runs of the sample's records, with raw stacks and with every stale byte set.
pub fn seeds() -> Vec<Vec<u8>> {
    let raw = |record: Record| {
        let mut bytes = Vec::new();
        let mut writer = RecordWriter::new(&mut bytes, record.header, record.payload());
        for mut it in record.sections() {
            it.kind = if it.kind == section::FRAMES { section::USER_STACK } else { it.kind };
            writer.section(it);
        }
        let clean = Record::parse(&bytes).map(cleaned);
        for at in 0..bytes.len() {
            let before = std::mem::replace(&mut bytes[at], b'?');
            if Record::parse(&bytes).map(cleaned) != clean {
                bytes[at] = before;
            }
        }
        bytes
    };
    let records: Vec<_> = SAMPLE.1.iter().flat_map(Block::records).take(240).map(raw).collect();
    records.chunks(6).map(<[_]>::concat).collect()
}
