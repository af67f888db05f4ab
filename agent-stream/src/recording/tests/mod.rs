//! Synthetic streams, and what the tests do with them.

mod damage;
mod flight;
mod hostile;
mod round_trip;

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use proptest::test_runner::{Config, RngSeed};
use tripline_common::record::Header;
use zerocopy::IntoBytes;

use super::{Error, Input, Reader, Replay, Writer};
use crate::loss::counter::StreamCounter;
use crate::loss::{Gap, Summary};
use crate::model::catalog::{Catalog, EventKind, EventType, Field, Place, Tracepoint, Type};
use crate::model::record::RecordWriter;
use crate::model::stream::{Block, Sink};

/// All of its payload is kept.
const CALL: u16 = 0;
/// A `u16`, a hole, and a name of 8 bytes.
const HOLED: u16 = 1;

fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn catalog() -> Catalog {
    let tracepoint = Tracepoint { system: "s".into(), name: "n".into(), format: "f".into() };
    let field =
        |offset, size, ty| Field { name: "f".into(), place: Place::Fixed { offset, size }, ty };
    let call = EventType {
        name: "call".into(),
        kind: EventKind::SyscallEnter(tracepoint.clone()),
        fields: vec![field(0, 8, Type::Int { signed: true })],
    };
    let holed = EventType {
        name: "holed".into(),
        kind: EventKind::Tracepoint(tracepoint),
        fields: vec![field(0, 2, Type::Int { signed: false }), field(8, 8, Type::Text)],
    };
    Catalog { host: "host".into(), events: vec![call, holed], ..Catalog::default() }
}

/// Calls whose argument is their time.
fn calls(times: impl IntoIterator<Item = u64>) -> Block {
    let mut records = Vec::new();
    for ts in times {
        RecordWriter::new(&mut records, Header { ts, ..Header::default() }, ts.as_bytes());
    }
    Block { records: records.into(), ..Block::default() }
}

/// Ten chunks, of the calls at times 0 to 99, 100 to 199 and so on.
fn ten_chunks() -> Vec<u8> {
    let chunk = |n: u64| Block { wall_offset: n as i64, ..calls(n * 100..n * 100 + 100) };
    record(&(0..10).map(chunk).collect::<Vec<_>>())
}

fn record(blocks: &[Block]) -> Vec<u8> {
    let (mut file, mut counter) = (Vec::new(), StreamCounter::new(2));
    let mut writer = Writer::new(&catalog(), &mut file).unwrap();
    for block in blocks {
        writer.write(block).unwrap();
        block.records().for_each(|record| counter.pass(&record));
    }
    writer.finish(&counter.summary()).unwrap();
    file
}

fn open(file: &[u8]) -> Result<Reader, Error> {
    Reader::open(Input::new(io::Cursor::new(file.to_vec()))?)
}

struct Replayed {
    blocks: Vec<Block>,
    summary: Option<Summary>,
    faults: Vec<String>,
}

fn replay(mut reader: Reader) -> Replayed {
    let blocks = std::iter::from_fn(|| reader.next_block().unwrap()).collect();
    Replayed { blocks, summary: reader.summary().cloned(), faults: reader.faults().listed.clone() }
}

impl Replayed {
    fn times(&self) -> Vec<u64> {
        let records = self.blocks.iter().flat_map(Block::records);
        records.filter(|record| !record.is_meta()).map(|record| record.header.ts).collect()
    }

    fn gaps(&self) -> Vec<Gap> {
        self.blocks.iter().flat_map(Block::records).filter_map(|record| record.gap()).collect()
    }
}

/// A file that can be read while something else owns its writer.
#[derive(Clone, Default)]
struct SharedFile(Arc<Mutex<Vec<u8>>>);

impl SharedFile {
    fn replay(&self) -> Replayed {
        replay(open(&self.0.lock().unwrap()).unwrap())
    }
}

impl Write for SharedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    for _ in 0..3000 {
        if condition() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    panic!("it did not happen in a minute");
}
