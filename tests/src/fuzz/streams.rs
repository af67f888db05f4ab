//! Records from rings, recordings and `perf.data` files.

use std::io::Cursor;
use std::mem::offset_of;
use std::sync::LazyLock;

use tripline::enrich::paths::Paths;
use tripline::enrich::reread::Reread;
use tripline::enrich::stacks::{History, KernelNames, Stacks};
use tripline::enrich::{Filtered, Mapped};
use tripline::merge::{Flush, Merger};
use tripline::model::books::Summary;
use tripline::model::catalog::Catalog;
use tripline::model::record::{Record, RecordWriter, Records};
use tripline::model::stream::{Block, Sink};
use tripline::recording::{Input, Reader, Replay, Writer};
use tripline::session::import::Import;
use tripline_common::record::{Header, meta, section};

use super::outputs;
use crate::{Run, perf};

const RECORDING: &[u8] = include_bytes!("../../e2e/recording/version-1.tl");

static SAMPLE: LazyLock<(Catalog, Vec<Block>)> = LazyLock::new(|| {
    let mut reader = Reader::open(input(RECORDING)).unwrap();
    (reader.catalog().clone(), outputs::read_all(&mut reader))
});

fn input(bytes: &[u8]) -> Input {
    Input::new(Cursor::new(bytes.to_vec())).unwrap()
}

/// The end of the stages, which checks all that they let through.
struct Checker(Vec<Block>);

impl Sink for Checker {
    fn write(&mut self, block: &Block) -> std::io::Result<()> {
        self.0.push(block.clone());
        Ok(())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> std::io::Result<()> {
        outputs::check_all(&SAMPLE.0, &self.0);
        outputs::check_recording(&SAMPLE.0, &self.0);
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

/// Records end to end, which take the way of a live capture.
pub fn ring(input: &[u8]) -> bool {
    if !Records::new(input).all(|it| could_come_from_a_program(&it)) {
        return false;
    }
    let events = SAMPLE.0.events.len();
    let kernel = KernelNames::recorded(Default::default(), 0);
    let mut stacks = Stacks::new(History::new(true), kernel, Vec::new(), true);
    let next = Box::new(Checker(Vec::new()));
    let next = Box::new(Mapped { change: move |block| stacks.apply(block), next });
    let next = Box::new(Paths::new(&[], Default::default(), Filtered::new(events), next));
    let mut stages = Reread::new(vec![None; events], Filtered::new(events), next);

    let mut merger = Merger::new(usize::MAX, 0);
    let last = merger.push(0, input);
    merger.flush(Flush::Final, |records| {
        assert!(Records::new(&records).is_sorted_by_key(|it| it.header.ts));
        stages.write(&Block { records, wall_offset: 1, frames: Vec::new() }).unwrap();
    });
    stages.finish(&Summary::default()).unwrap();
    last.is_some()
}

/// Runs of the sample's records, with stacks as the kernel has them.
pub fn ring_seeds() -> Vec<Vec<u8>> {
    let raw = |record: Record| {
        let mut bytes = Vec::new();
        let mut writer = RecordWriter::new(&mut bytes, record.header, record.payload());
        for mut it in record.sections() {
            it.kind = if it.kind == section::FRAMES { section::USER_STACK } else { it.kind };
            writer.section(it);
        }
        bytes
    };
    let records: Vec<_> = SAMPLE.1.iter().flat_map(Block::records).map(raw).collect();
    records.chunks(6).take(40).map(<[_]>::concat).collect()
}

/// Where a chunk's header has its numbers; see `docs/recording-format.md`.
const BODY_LEN: usize = 16;
const CONTENT_LEN: usize = 20;
const BODY_CRC: usize = 60;
const HEADER_CRC: usize = 64;
const CHUNK_HEADER_LEN: usize = 68;
const FILE_HEADER_LEN: usize = 16;

/// Changes each chunk's body, and makes its header agree.
fn rewrite_chunks(file: &[u8], change: impl Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let (head, mut rest) = file.split_at(FILE_HEADER_LEN.min(file.len()));
    let mut out = head.to_vec();
    while let Some((header, after)) = rest.split_first_chunk::<CHUNK_HEADER_LEN>() {
        let len = u32::from_le_bytes(*header[BODY_LEN..].first_chunk().unwrap()) as usize;
        let (body, after) = after.split_at(len.min(after.len()));
        let (mut header, changed) = (*header, change(body));
        let mut set =
            |at: usize, value: u32| header[at..][..4].copy_from_slice(&value.to_le_bytes());
        set(BODY_LEN, changed.len() as u32);
        set(CONTENT_LEN, body.len() as u32);
        set(BODY_CRC, crc32fast::hash(&changed));
        out.extend(&header[..HEADER_CRC]);
        out.extend(crc32fast::hash(&header[..HEADER_CRC]).to_le_bytes());
        out.extend(changed);
        rest = after;
    }
    out
}

fn check_replay(mut replay: impl Replay) -> bool {
    let blocks = outputs::read_all(&mut replay);
    outputs::check_all(replay.catalog(), &blocks);
    replay.faults().listed.is_empty()
}

/// A recording whose chunks are not compressed. Checksums would stop every change at the door.
pub fn recording(plain: &[u8]) -> bool {
    let file = rewrite_chunks(plain, |content| zstd::bulk::compress(content, -5).unwrap());
    Reader::open(input(&file)).is_ok_and(check_replay)
}

/// Each has one event of the sample, since a long catalog would take all the mutations.
pub fn recording_seeds() -> Vec<Vec<u8>> {
    let seed = |(catalog, blocks): (Catalog, Vec<Block>)| {
        let file = outputs::written((&catalog, &blocks), Writer::new);
        rewrite_chunks(&file, |body| zstd::decode_all(body).unwrap())
    };
    single_events().map(seed).collect()
}

fn single_events() -> impl Iterator<Item = (Catalog, Vec<Block>)> {
    let (catalog, blocks) = &*SAMPLE;
    (0..).zip(&catalog.events).map(move |(number, event): (u16, _)| {
        let few = |block: &Block| {
            let own = block.records().filter(|it| it.header.event == number).take(3);
            let renumbered = own.map(|record| {
                let mut bytes = record.bytes.to_vec();
                bytes[offset_of!(Header, event)..][..2].fill(0);
                bytes
            });
            Block { records: renumbered.flatten().collect(), ..block.clone() }
        };
        (
            Catalog { events: vec![event.clone()], ..catalog.clone() },
            blocks.iter().map(few).collect(),
        )
    })
}

pub fn perf_data(file: &[u8]) -> bool {
    Import::open(input(file), Merger::new(1 << 20, 0)).is_ok_and(check_replay)
}

/// Our own exports, and perf's in both of its layouts.
pub fn perf_data_seeds() -> Vec<Vec<u8>> {
    let export = |(catalog, blocks): (Catalog, Vec<Block>)| {
        outputs::written((&catalog, &blocks), tripline::sink::perf_data::new)
    };
    let mut seeds: Vec<_> = single_events().map(export).collect();
    let file = tempfile::tempdir().unwrap();
    for options in ["-g -e sched:sched_process_exit", "-z --call-graph dwarf,256 -c 20 -e faults:u"]
    {
        let record = |output: &str| {
            let line =
                format!("record -q -B -N --no-bpf-event --synth=no {options} -o {output} true");
            perf(&line).current_dir(&file).run().success().stdout_bytes
        };
        record("a");
        seeds.extend([record("-"), std::fs::read(file.path().join("a")).unwrap()]);
    }
    seeds
}
