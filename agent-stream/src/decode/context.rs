//! The sections that the agent adds to a record.

use tripline_common::record::{COMM_LEN, section, state};

use crate::model::record::{Record, until_nul};

/// The indexes into its block's frames of a record's stack, innermost first.
pub fn frames<'a>(
    record: &Record<'a>,
) -> Option<impl ExactSizeIterator<Item = usize> + DoubleEndedIterator + use<'a>> {
    let (indexes, _) = record.sections().find(|it| it.kind == section::FRAMES)?.data.as_chunks();
    Some(indexes.iter().map(|&index| u32::from_ne_bytes(index) as usize))
}

/// Whether the stack went deeper than [`frames`] gives.
pub fn stack_is_cut(record: &Record) -> bool {
    record.section(section::FRAMES, 0).is_some_and(|it| it.state == state::CUT)
}

/// The strings of an `ARGS` section.
pub fn arguments(data: &[u8]) -> impl Iterator<Item = &[u8]> {
    data.split_inclusive(|&byte| byte == 0).map(until_nul)
}

/// The pids and names of a `PARENTS` section.
pub fn parents(data: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    let entries = data.chunks_exact(size_of::<u32>() + COMM_LEN);
    let entries = entries.filter_map(<[u8]>::split_first_chunk);
    entries.map(|(pid, comm)| (u32::from_ne_bytes(*pid), until_nul(comm)))
}
