//! Recordings and `perf.data` files.

use std::io::Cursor;
use std::mem::offset_of;
use std::sync::LazyLock;

use tripline::session::import::Import;
use tripline_common::record::Header;
use tripline_stream::merge::Merger;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Block;
use tripline_stream::recording::{Input, Reader, Replay, Writer};

use super::outputs;
use crate::{Run, perf};

const RECORDING: &[u8] = include_bytes!("../../e2e/recording/version-1.tl");

pub static SAMPLE: LazyLock<(Catalog, Vec<Block>)> = LazyLock::new(|| {
    let mut reader = Reader::open(input(RECORDING)).unwrap();
    (reader.catalog().clone(), outputs::read_all(&mut reader))
});

fn input(bytes: &[u8]) -> Input {
    Input::new(Cursor::new(bytes.to_vec())).unwrap()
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
        outputs::written((&catalog, &blocks), tripline_stream::output::perf_data::new)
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
