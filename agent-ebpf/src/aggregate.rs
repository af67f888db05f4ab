//! Counts and histograms by label, and the values that they and spans take from a record.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::{
    bpf_map_lookup_elem, bpf_map_update_elem, bpf_probe_read_kernel, bpf_probe_read_kernel_str,
};
use tripline_common::budget::{
    BUCKETS, Histogram, MAX_DIGESTED_LEN, MAX_PIECES, Step, TEXT_LEN, UNREADABLE_TEXT, action,
    bucket, digest, piece, scratch, step_flag,
};
use tripline_common::filter::{Machine, text_section};
use tripline_common::record::flag;
use tripline_common::shared::WINDOW;

use crate::asm::{atomic_add, opaque};
use crate::draft::Draft;
use crate::maps::{COUNTS, HISTOGRAMS, STEPS, raw};
use crate::memory::{get, member, set};
use crate::open_spans::{open_span, opens};

#[unsafe(no_mangle)]
static EMPTY: Histogram = Histogram { sum: 0, buckets: [0; BUCKETS] };

/// Old kernels verify a global function even if nothing calls it; this keeps that short.
#[inline(always)]
pub fn find(draft: u32, step: u32) -> Option<(Draft, &'static Step)> {
    if setting!(budget.steps) == 0 {
        return None;
    }
    Some((Draft::at(draft)?, STEPS.get(step)?))
}

#[inline(always)]
pub fn word(draft: Draft, offset: usize) -> *mut u64 {
    member!(draft.buffer, scratch).cast::<u64>().wrapping_byte_add(offset)
}

#[inline(always)]
fn clear(draft: Draft, key: usize, words: u32) {
    (1..=words as usize).for_each(|index| set(word(draft, key + 8 * index), 0));
}

/// Runs for a hit that has passed its filter. `start` is what a span keeps as its time. Returns zero
/// if the event has no such step.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_step(draft: u32, index: u32, start: u64) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let is_due = match step.action {
        action::NONE => return 0,
        action::END => false,
        action::START => step.flags & step_flag::HELD == 0 && opens(step, draft.header().flags),
        _ => draft.header().flags & flag::DEFERRED == 0,
    };
    if !is_due || gather(draft.index, index) == 0 {
        return 1;
    }
    let value = get(word(draft, scratch::VALUE));
    match step.action {
        action::COUNT => {
            if let Some(count) = cell(draft, raw(&COUNTS), step) {
                atomic_add(count, 1);
            }
        }
        action::START => _ = open_span(draft.index, index, start),
        action::MEASURE_SIGNED => measure(draft, step, value, (value as i64).max(0) as u64),
        _ => measure(draft, step, value, value),
    }
    1
}

/// Copies a step's values to the scratch area. Returns zero if the record lacks a key or the number
/// to measure; a label may be missing.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn gather(draft: u32, index: u32) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    clear(draft, scratch::SERIES, setting!(budget.label_words));
    clear(draft, scratch::SPAN, setting!(budget.key_words));
    for position in 0..MAX_PIECES {
        if step.pieces[position].kind == piece::NONE {
            break;
        }
        if copy_piece(draft.index, index, position as u32) == 0
            && usize::from(step.pieces[position].to) < scratch::SERIES
        {
            return 0;
        }
    }
    1
}

/// Returns zero if the record lacks the value.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_piece(draft: u32, index: u32, position: u32) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let Some(piece) = step.pieces.get(opaque(position as usize)) else { return 0 };
    if draft.header().payload_len < piece.payload_len {
        return 0;
    }
    let to = word(draft, opaque(piece.to.into()) & (scratch::REACH - 8));
    let bits = draft.word(piece.offset.into());
    let (top, down) = (bits << (piece.up % 64), piece.down % 64);
    match piece.kind {
        piece::UNSIGNED => set(to, top >> down),
        piece::SIGNED => set(to, (top as i64 >> down) as u64),
        piece::THREAD if draft.header().tid != 0 => set(to, draft.header().tid.into()),
        piece::THREAD | piece::TASK => set(to, get(member!(draft.buffer, task))),
        kind => {
            let room = usize::from(piece.len);
            let (offset, whole, room) = match kind {
                piece::LOCATED_TEXT => {
                    (piece.base.wrapping_add(bits as u16), (bits >> 16) as u16, room)
                }
                piece::SECTION_TEXT => {
                    let found = text_section(&draft, draft.header().payload_len, piece.base);
                    let Some((offset, len, _)) = found else {
                        set(to.wrapping_byte_add(TEXT_LEN), UNREADABLE_TEXT.into());
                        return 1;
                    };
                    // A section does not end in a NUL, so the helper must stop and add one.
                    (offset as u16, len as u16, len as usize + 1)
                }
                _ => (piece.offset, piece.base, room),
            };
            let from = draft.byte::<WINDOW>(draft.start() + usize::from(offset));
            let len = opaque(room).min(TEXT_LEN);
            // SAFETY: the scratch area has room for `TEXT_LEN` bytes after any piece's start.
            let copied = unsafe {
                match kind {
                    piece::BYTES => bpf_probe_read_kernel(to.cast(), len as u32, from.cast()),
                    _ => bpf_probe_read_kernel_str(to.cast(), len as u32, from.cast()),
                }
            };
            if copied == TEXT_LEN as i64 && usize::from(piece.len) > TEXT_LEN {
                let digest = digest_text(draft.index, offset.into(), whole.into());
                set(to.wrapping_byte_add(TEXT_LEN), digest);
            }
        }
    }
    1
}

/// What tells apart strings that are cut alike. It is zero for one that fits.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn digest_text(draft: u32, offset: u32, len: u32) -> u64 {
    const STRIDE: u32 = TEXT_LEN as u32;
    let (mut state, end) = (0, offset.wrapping_add(len));
    for stride in 0..MAX_DIGESTED_LEN as u32 / STRIDE {
        let from = offset.wrapping_add(STRIDE - 1 + stride * STRIDE);
        state = digest_stride(draft, from, end, state);
        if state >> 32 != 0 {
            break;
        }
    }
    state as u32 as u64
}

/// Sets bit 32 at the string's end.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn digest_stride(draft: u32, from: u32, end: u32, state: u64) -> u64 {
    let Some((draft, _)) = find(draft, 0) else { return 1 << 32 };
    let mut state = state as u32;
    for at in (0..TEXT_LEN as u32).map(|step| from.wrapping_add(step)) {
        match Machine::byte(&draft, at) {
            byte @ 1.. if at < end => state = digest(state, byte),
            _ => return u64::from(state) | 1 << 32,
        }
    }
    state.into()
}

#[inline(always)]
pub fn lookup(map: *mut c_void, key: *mut u64) -> Option<*mut u64> {
    // SAFETY: the verifier checks the key's room.
    let value = unsafe { bpf_map_lookup_elem(map, key.cast()) };
    (!value.is_null()).then_some(value.cast())
}

#[inline(always)]
pub fn insert<T>(map: *mut c_void, key: *mut u64, value: *const T, flags: u32) -> i64 {
    // SAFETY: the verifier checks the room of both.
    unsafe { bpf_map_update_elem(map, key.cast(), value.cast(), flags.into()) as i32 as i64 }
}

/// This CPU's value for the labels in the scratch area; for the overflow, if the map is full.
#[inline(always)]
fn cell(draft: Draft, map: *mut c_void, step: &Step) -> Option<*mut u64> {
    let key = word(draft, scratch::SERIES);
    set(key, step.series.into());
    if let Some(cell) = lookup(map, key) {
        return Some(cell);
    }
    insert(map, key, &raw const EMPTY, BPF_NOEXIST);
    if let Some(cell) = lookup(map, key) {
        return Some(cell);
    }
    clear(draft, scratch::SERIES, setting!(budget.label_words));
    set(key, u64::from(step.series) | 1 << 32);
    lookup(map, key)
}

#[inline(always)]
pub fn measure(draft: Draft, step: &Step, value: u64, size: u64) {
    if let Some(cell) = cell(draft, raw(&HISTOGRAMS), step) {
        atomic_add(cell, value as i64);
        atomic_add(cell.wrapping_add(1 + opaque(bucket(size)).min(BUCKETS - 1)), 1);
    }
}
