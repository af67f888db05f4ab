//! The one meaning of a filter. The eBPF programs and the agent both run this code.
//!
//! A filter is a list of tests, each of which names the tests to run next if it holds and if it
//! fails. A test that cannot tell takes both ways, so the verdict is undecided only when the
//! missing value matters.

use core::mem::offset_of;

use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::record::{HEADER_LEN, Header, SECTION_HEADER_LEN, padded, section, state};

/// A set of next steps has a bit for each test, and these two.
pub const ACCEPT: u32 = 1 << 31;
pub const REJECT: u32 = 1 << 30;
pub const MAX_TESTS: u32 = 30;

/// A row of the automaton that matches text: the next state for each byte. NUL ends the text.
pub type Transitions = [u16; 256];
/// The automaton's two final states.
pub const MISMATCH: u32 = 0;
pub const MATCH: u32 = 1;

const STRIDE: u32 = 64;
const MAX_TEXT_LEN: u32 = 8192;
/// A record's `TEXT` sections come first, and it has at most this many.
const MAX_TEXTS: u32 = 6;

pub mod kind {
    /// `(word & mask) - low`, within the mask, is at most `span`.
    pub const RANGE: u16 = 0;
    /// The masked word is less than that at `other`, after both are XORed with `low`.
    pub const LESS: u16 = 1;
    /// The `other` bytes at `offset` match.
    pub const FIXED_TEXT: u16 = 2;
    /// The word at `offset` holds a length, and a position that counts from `other`.
    pub const LOCATED_TEXT: u16 = 3;
    /// The `TEXT` section with index `other` matches.
    pub const SECTION_TEXT: u16 = 4;
}

/// Offsets count from the start of the record.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, FromZeros, IntoBytes, Immutable)]
pub struct Test {
    pub mask: u64,
    pub low: u64,
    pub span: u64,
    pub if_true: u32,
    pub if_false: u32,
    pub kind: u16,
    pub offset: u16,
    pub other: u16,
    /// A record with a shorter payload lacks the value.
    pub payload_len: u16,
    pub start_state: u32,
    pub reserved: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Reject,
    Undecided,
}

/// Access to a record and the compiled filters.
///
/// An eBPF program overrides the last two methods with calls of the functions of the same name
/// from separately verified functions. Verified inline, the nested loops would be too complex.
pub trait Machine {
    /// Eight little-endian bytes of the record. Those past its end may hold anything.
    fn word(&self, offset: u32) -> u64;
    fn byte(&self, offset: u32) -> u8;
    fn test(&self, index: u32) -> Option<&Test>;
    fn transition(&self, state: u32, byte: u8) -> u32;

    fn next_steps(&self, index: u32) -> u32 {
        next_steps(self, index)
    }

    fn scan(&self, state: u32, from: u32, to: u32) -> u32 {
        scan(self, state, from, to)
    }
}

/// Runs the filter whose first test is `first`.
#[inline(always)]
pub fn verdict(machine: &(impl Machine + ?Sized), first: u32) -> Verdict {
    let mut steps = 1;
    for test in 0..MAX_TESTS {
        let to_run = (steps & !(ACCEPT | REJECT)) >> test;
        if to_run == 0 {
            break;
        }
        if to_run & 1 != 0 {
            steps |= machine.next_steps(first + test);
        }
    }
    match steps & (ACCEPT | REJECT) {
        ACCEPT => Verdict::Accept,
        REJECT => Verdict::Reject,
        _ => Verdict::Undecided,
    }
}

#[inline(always)]
pub fn next_steps(machine: &(impl Machine + ?Sized), index: u32) -> u32 {
    let Some(test) = machine.test(index) else { return ACCEPT | REJECT };
    match holds(machine, test) {
        Some(true) => test.if_true,
        Some(false) => test.if_false,
        None => test.if_true | test.if_false,
    }
}

#[inline(always)]
fn holds(machine: &(impl Machine + ?Sized), test: &Test) -> Option<bool> {
    let payload_len = machine.word(offset_of!(Header, payload_len) as u32) as u16;
    if payload_len < test.payload_len {
        return None;
    }
    let (offset, other) = (u32::from(test.offset), u32::from(test.other));
    let word = machine.word(offset);
    let (from, len, whole) = match test.kind {
        kind::RANGE => {
            return Some((word & test.mask).wrapping_sub(test.low) & test.mask <= test.span);
        }
        kind::LESS => {
            return Some(
                (word & test.mask) ^ test.low < (machine.word(other) & test.mask) ^ test.low,
            );
        }
        kind::FIXED_TEXT => (offset, other, true),
        kind::LOCATED_TEXT => (other + u32::from(word as u16), word as u32 >> 16, true),
        _ => text_section(machine, payload_len, test.other)?,
    };
    let mut state = test.start_state;
    for stride in 0..MAX_TEXT_LEN / STRIDE {
        if state <= MATCH || stride * STRIDE >= len {
            break;
        }
        state = machine.scan(state, from + stride * STRIDE, from + len);
    }
    if state > MATCH && whole {
        state = machine.transition(state, 0);
    }
    (state <= MATCH).then_some(state == MATCH)
}

/// Where a readable string is, its length, and whether that is all of it.
#[inline(always)]
pub fn text_section(
    machine: &(impl Machine + ?Sized),
    payload_len: u16,
    index: u16,
) -> Option<(u32, u32, bool)> {
    let size = u32::from(machine.word(offset_of!(Header, size) as u32) as u16);
    let mut at = (HEADER_LEN + padded(payload_len.into())) as u32;
    for _ in 0..MAX_TEXTS {
        if at >= size {
            break;
        }
        let header = machine.word(at);
        let (state, len) = ((header >> 32) as u16, (header >> 48) as u32);
        at += SECTION_HEADER_LEN as u32;
        if header as u32 == u32::from(index) << 16 | u32::from(section::TEXT) {
            return (state != state::UNREADABLE).then_some((at, len, state == state::WHOLE));
        }
        at += padded(len as usize) as u32;
    }
    None
}

/// Feeds the automaton one stride of the bytes in `from..to`.
#[inline(always)]
pub fn scan(machine: &(impl Machine + ?Sized), mut state: u32, from: u32, to: u32) -> u32 {
    for step in 0..STRIDE {
        if state <= MATCH || from + step >= to {
            break;
        }
        state = machine.transition(state, machine.byte(from + step));
    }
    state
}
