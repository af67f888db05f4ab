use proptest::collection::vec;
use proptest::prelude::*;
use tripline_common::record::{HEADER_LEN, section};

use super::*;
use crate::model::record::{Record, Section};
use crate::model::stream::Frame;
use crate::recording::Timer;

prop_compose! {
    fn frame()(
        ip: u64, kernel: bool, inlined: bool, offset: u64, line: Option<u32>,
        symbol: Option<String>, module: Option<String>, file: Option<String>,
        file_offset: Option<u64>, build_id: Vec<u8>, symbol_size: u32,
    ) -> Arc<Frame> {
        Arc::new(Frame {
            ip, kernel, inlined, symbol, offset, module, file, line, file_offset, build_id, symbol_size,
        })
    }
}

prop_compose! {
    /// Few tasks and lengths, so that contexts repeat.
    fn call()(
        ts: u64, tid in 0..2u32, flags in 0..2u16, comm in "(a|\\x01b|sixteen-letters!)",
        payload in prop_oneof![vec(0..2u8, 24), vec(any::<u8>(), 13), vec(any::<u8>(), 0..700)],
        text: Option<Vec<u8>>, stack in vec(0..4u32, 0..3),
    ) -> Vec<u8> {
        let mut header = Header { ts, tid, flags, pid: 7, uid: 8, cpu: 9, ..Header::default() };
        header.comm[..comm.len()].copy_from_slice(comm.as_bytes());
        let mut bytes = Vec::new();
        let mut record = RecordWriter::new(&mut bytes, header, &payload);
        if let Some(data) = &text {
            record.section(Section { kind: section::TEXT, index: 3, state: 1, data });
        }
        if !stack.is_empty() {
            record.section(Section::whole(section::FRAMES, 0, stack.as_bytes()));
        }
        bytes
    }
}

prop_compose! {
    fn block()(calls in vec(call(), 0..20), wall_offset in -1..1i64, frames in vec(frame(), 4))
    -> Block {
        Block { records: calls.concat().into(), wall_offset, frames }
    }
}

/// What a sink can see of each record, whichever way they are split into blocks.
fn meaning(blocks: &[Block]) -> Vec<impl PartialEq + std::fmt::Debug> {
    let of = |block: &Block, record: Record| {
        let stack = record.section(section::FRAMES, 0).map_or(&[][..], |section| section.data);
        let frame = |&index| block.frames[u32::from_le_bytes(index) as usize].clone();
        let stack: Vec<_> = stack.as_chunks().0.iter().map(frame).collect();
        let text =
            record.section(section::TEXT, 3).map(|section| (section.state, section.data.to_vec()));
        (block.wall_offset, record.header, record.payload().to_vec(), text, stack)
    };
    blocks.iter().flat_map(|block| block.records().map(move |record| of(block, record))).collect()
}

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn any_stream_comes_back_the_same(blocks in vec(block(), 0..4)) {
        let reader = open(&record(&blocks)).unwrap();
        prop_assert_eq!(reader.catalog(), &catalog());
        let replayed = replay(reader);
        prop_assert_eq!(meaning(&replayed.blocks), meaning(&blocks));
        prop_assert!(replayed.faults.is_empty());
        prop_assert_eq!(replayed.summary.unwrap().events[0].emitted, meaning(&blocks).len() as u64);
    }
}

#[test]
fn a_block_larger_than_a_chunk_is_split() {
    let replayed = replay(open(&record(&[calls(0..100_000)])).unwrap());
    assert!(replayed.blocks.len() > 1);
    assert!(replayed.times().into_iter().eq(0..100_000));
}

#[test]
fn stale_bytes_and_copied_memory_stay_out_of_the_file() {
    let header = Header { event: HOLED, comm: *b"app\0############", ..Header::default() };
    let mut bytes = Vec::new();
    RecordWriter::new(&mut bytes, header, b"12######name\0#####")
        .section(Section::whole(section::STACK_COPY, 0, b"########"))
        .section(Section::whole(section::PARENTS, 0, b"\x01\0\0\0init\0###########"));
    bytes[HEADER_LEN + 18..][..6].fill(b'#');
    bytes.last_chunk_mut::<4>().unwrap().fill(b'#');

    let file = record(&[Block { records: bytes.into(), ..Block::default() }]);
    let block = &replay(open(&file).unwrap()).blocks[0];
    let record = block.records().next().unwrap();
    assert_eq!(record.payload(), b"12\0\0\0\0\0\0name\0\0\0\0\0\0");
    assert_eq!(record.comm(), b"app");
    assert_eq!(record.sections().count(), 1);
    assert!(!block.records.contains(&b'#'));
}

#[test]
fn a_stream_that_goes_quiet_reaches_the_file() {
    let file = SharedFile::default();
    let mut sink = Timer::new(Writer::new(&catalog(), file.clone()).unwrap()).unwrap();
    for count in 1..=2 {
        sink.write(&calls([count])).unwrap();
        wait_until(|| file.replay().times().len() as u64 == count);
    }
}

#[test]
fn a_time_range_reads_only_its_chunks() {
    let mut reader = open(&ten_chunks()).unwrap();
    reader.skip_outside(250..=300);
    let replayed = replay(reader);
    assert!(replayed.times().into_iter().eq(200..400));
    assert!(replayed.faults.is_empty());
}

#[test]
fn a_long_unbroken_stream_keeps_its_order_across_cores() {
    let blocks: Vec<_> = (0..150).map(|n| calls(n * 2000..(n + 1) * 2000)).collect();
    let replayed = replay(open(&record(&blocks)).unwrap());
    assert!(replayed.times().into_iter().eq(0..300_000) && replayed.faults.is_empty());
}
