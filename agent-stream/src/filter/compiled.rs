//! A compiled filter, and its verdict on a record.

use tripline_common::filter;
pub use tripline_common::filter::Verdict;
use tripline_common::filter::{MISMATCH, Machine, Test, Transitions, kind};
use tripline_common::record::HEADER_LEN;

use crate::model::record::{Record, known};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub tests: Vec<Test>,
    /// One row for each state. The first two rows, those of the final states, are unused.
    pub transitions: Vec<Transitions>,
}

impl Filter {
    #[inline]
    pub fn verdict(&self, record: &Record) -> Verdict {
        filter::verdict(&FilterRun { filter: self, record: record.bytes }, 0)
    }

    /// Adds a second filter's tests after these, and returns the index of the first, unless the
    /// two are too large together.
    pub fn append(&mut self, other: &Self) -> Option<u16> {
        let fits = |ours: usize, theirs: usize| ours + theirs < u16::MAX.into();
        let first = self.tests.len();
        if !fits(first, other.tests.len()) || !fits(self.transitions.len(), other.transitions.len())
        {
            return None;
        }
        let shift = self.add_automaton(&other.transitions);
        let moved = |test: &Test| Test { start_state: test.start_state + shift, ..*test };
        self.tests.extend(other.tests.iter().map(moved));
        Some(first as u16)
    }

    /// Adds an automaton whose states are numbered like this one's, and returns how far its own
    /// have moved.
    pub fn add_automaton(&mut self, rows: &[Transitions]) -> u32 {
        const FINAL_STATES: usize = 2;
        self.transitions.resize(self.transitions.len().max(FINAL_STATES), [0; 256]);
        let shift = (self.transitions.len() - FINAL_STATES) as u16;
        let moved =
            |state: u16| if usize::from(state) < FINAL_STATES { state } else { state + shift };
        self.transitions.extend(rows.iter().skip(FINAL_STATES).map(|row| row.map(moved)));
        shift.into()
    }
}

struct FilterRun<'a> {
    filter: &'a Filter,
    record: &'a [u8],
}

impl Machine for FilterRun<'_> {
    #[inline]
    fn word(&self, offset: u32) -> u64 {
        let rest = self.record.get(offset as usize..).unwrap_or_default();
        u64::from_le_bytes(match rest.first_chunk() {
            Some(word) => *word,
            None => std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0)),
        })
    }

    #[inline]
    fn byte(&self, offset: u32) -> u8 {
        self.record.get(offset as usize).copied().unwrap_or(0)
    }

    #[inline]
    fn test(&self, index: u32) -> Option<&Test> {
        self.filter.tests.get(index as usize)
    }

    #[inline]
    fn next_steps(&self, index: u32) -> u32 {
        let is_unknown =
            |at: u16| usize::from(at) < HEADER_LEN && known(self.word(at.into()) as u32).is_none();
        match self.test(index) {
            Some(test)
                if matches!(test.kind, kind::RANGE | kind::LESS) && is_unknown(test.offset)
                    || test.kind == kind::LESS && is_unknown(test.other) =>
            {
                test.if_true | test.if_false
            }
            _ => filter::next_steps(self, index),
        }
    }

    #[inline]
    fn transition(&self, state: u32, byte: u8) -> u32 {
        let row = self.filter.transitions.get(state as usize);
        row.map_or(MISMATCH, |row| row[usize::from(byte)].into())
    }
}
