//! Puts back in the stream the starts that the kernel held until their spans proved long enough.

use tripline_common::record::section;
use tripline_stream::model::record::RecordWriter;
use tripline_stream::model::stream::Block;

/// Each start comes just before its end, with its own time. Only the pairer reads it.
pub fn unfold(block: Block) -> Block {
    let mut out = Vec::with_capacity(block.records.len());
    for record in block.records() {
        let Some(start) = record.section(section::HELD_START, 0) else {
            out.extend_from_slice(record.bytes);
            continue;
        };
        out.extend_from_slice(start.data);
        let mut end = RecordWriter::new(&mut out, record.header, record.payload());
        record
            .sections()
            .filter(|section| section.kind != section::HELD_START)
            .for_each(|section| _ = end.section(section));
    }
    Block { records: out.into(), ..block }
}
