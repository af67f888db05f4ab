//! Files whose checksums are right and whose content is not.

use proptest::collection::vec;
use proptest::prelude::*;
use tripline_common::record::section;

use super::*;
use crate::loss::Cause;
use crate::model::record::Section;
use crate::recording::chunk::{Compressor, MAX_LEN, kind};
use crate::recording::decode::ChunkDecoder;
use crate::recording::encode::ChunkEncoder;
use crate::recording::writer::ChunkFile;
use crate::wire::put_varint;

fn forge(content: &[u8], records: u32) -> Replayed {
    let mut chunk = Compressor::new().chunk(kind::RECORDS, &[content]).unwrap();
    chunk.header.records = records.into();
    let mut file = Vec::new();
    ChunkFile::create(&mut file, &catalog()).unwrap().append(&chunk).unwrap();
    replay(open(&file).unwrap())
}

/// The content of a chunk of five records that uses every column.
fn honest_content() -> Vec<u8> {
    let mut records = calls([1, 2, 5000]).records.to_vec();
    Gap { from: 1, ts: 5000, cpu: None, event: HOLED, count: Some(1), cause: Cause::RingFull }
        .write(&mut records);
    RecordWriter::new(&mut records, Header { event: HOLED, ..Header::default() }, &[1; 30])
        .section(Section::whole(section::FRAMES, 0, [0u32, 0].as_bytes()));
    let mut encoder = ChunkEncoder::new(&catalog());
    let frames = vec![Arc::default()];
    encoder.push(&Block { records: records.into(), wall_offset: 0, frames }).unwrap();
    let chunk = encoder.seal().unwrap().unwrap();
    ChunkDecoder::default().content(&chunk.header, &chunk.body).unwrap().to_vec()
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn whatever_is_accepted_is_safe_to_index_with(
        changes in vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut content = honest_content();
        for (at, byte) in changes {
            *at.get_mut(&mut content) = byte;
        }
        for block in forge(&content, 5).blocks {
            let parsed: usize = block.records().map(|record| record.bytes.len()).sum();
            prop_assert_eq!(parsed, block.records.len());
            for record in block.records() {
                prop_assert!(record.is_meta() || record.header.event <= HOLED);
                prop_assert!(record.gap().is_none_or(|gap| gap.event <= HOLED));
                let stack = record.section(section::FRAMES, 0).map_or(&[][..], |section| section.data);
                for &index in stack.as_chunks().0 {
                    prop_assert!((u32::from_le_bytes(index) as usize) < block.frames.len());
                }
            }
        }
    }
}

#[test]
fn a_small_chunk_cannot_stand_for_unbounded_records() {
    let empty_calls = |count: usize| {
        let mut content = Vec::new();
        for len in [41, count, count, count, count, 0, 0] {
            put_varint(&mut content, len as u64);
        }
        content.resize(content.len() + 41 + 4 * count, 0);
        forge(&content, count as u32).times().len()
    };
    assert_eq!(empty_calls(MAX_LEN / 48), MAX_LEN / 48);
    assert_eq!(empty_calls(MAX_LEN / 48 + 1), 0);
}
