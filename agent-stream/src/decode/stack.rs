//! A record's call stack.

use tripline_common::record::{section, state};

use crate::model::record::Record;

/// The indexes into its block's frames of a record's stack, innermost first.
pub fn frames<'a>(
    record: &Record<'a>,
) -> Option<impl ExactSizeIterator<Item = usize> + DoubleEndedIterator + use<'a>> {
    let (indexes, _) =
        record.sections().find(|stack| stack.kind == section::FRAMES)?.data.as_chunks();
    Some(indexes.iter().map(|&index| u32::from_ne_bytes(index) as usize))
}

/// Whether the stack went deeper than [`frames`] gives.
pub fn is_cut(record: &Record) -> bool {
    record.section(section::FRAMES, 0).is_some_and(|stack| stack.state == state::CUT)
}
