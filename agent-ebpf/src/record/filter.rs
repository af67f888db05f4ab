//! Runs the shared filter code over a draft.

use tripline_common::filter;
use tripline_common::filter::{MISMATCH, Machine, Test, Verdict};
use tripline_common::settings::feature;
use tripline_common::shared::WINDOW;

use super::draft::Draft;
use crate::asm::opaque;
use crate::maps::{TESTS, TRANSITIONS};
use crate::settings::has;

/// Runs a filter. `filter` is one more than the index of its first test.
#[inline(always)]
pub fn verdict(draft: Draft, filter: u16) -> Verdict {
    filter::verdict(&draft, u32::from(filter) - 1)
}

/// Old kernels verify a global function even if nothing calls it; this keeps that short.
#[inline(always)]
fn filtered_draft(index: u32) -> Option<Draft> {
    has(feature::FILTER).then(|| Draft::at(index))?
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn filter_next_steps(draft: u32, index: u32) -> u32 {
    filtered_draft(draft).map_or(0, |draft| filter::next_steps(&draft, index))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn filter_scan(draft: u32, state: u32, from: u32, to: u32) -> u32 {
    filtered_draft(draft).map_or(MISMATCH, |draft| filter::scan(&draft, state, from, to))
}

impl Machine for Draft {
    #[inline(always)]
    fn word(&self, offset: u32) -> u64 {
        Draft::byte::<WINDOW>(*self, self.start() + offset as usize).cast().read()
    }

    #[inline(always)]
    fn byte(&self, offset: u32) -> u8 {
        self.word(offset) as u8
    }

    #[inline(always)]
    fn test(&self, index: u32) -> Option<&Test> {
        TESTS.get(index)
    }

    #[inline(always)]
    fn transition(&self, state: u32, byte: u8) -> u32 {
        TRANSITIONS.get(state).map_or(MISMATCH, |row| row[opaque(byte.into()) % 256].into())
    }

    #[inline(always)]
    fn next_steps(&self, index: u32) -> u32 {
        filter_next_steps(self.index, index)
    }

    #[inline(always)]
    fn scan(&self, state: u32, from: u32, to: u32) -> u32 {
        filter_scan(self.index, state, from, to)
    }
}
