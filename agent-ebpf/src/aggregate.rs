//! Counts and histograms by label, and the spans that feed them.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::helpers::generated::{
    bpf_map_delete_elem, bpf_map_lookup_elem, bpf_map_update_elem, bpf_probe_read_kernel_str,
};
use tripline_common::budget::{
    BUCKETS, Histogram, MAX_PIECES, Step, TEXT_LEN, action, bucket, keeping, piece, scratch,
};
use tripline_common::filter::Machine;
use tripline_common::shared::WINDOW;

use crate::asm::{atomic_add, opaque};
use crate::draft::Draft;
use crate::maps::{COUNTS, HISTOGRAMS, STARTS, STEPS, raw};
use crate::memory::{get, member, set};
use crate::task::Current;

/// The kernel sets no return probe deeper than this.
const MAX_CALL_DEPTH: u64 = 64;

#[unsafe(no_mangle)]
static EMPTY: Histogram = Histogram { sum: 0, buckets: [0; BUCKETS] };

/// Old kernels verify a global function even if nothing calls it; this keeps that short.
#[inline(always)]
fn find(draft: u32, step: u32) -> Option<(Draft, &'static Step)> {
    if setting!(budget.steps) == 0 {
        return None;
    }
    Some((Draft::at(draft)?, STEPS.get(step)?))
}

#[inline(always)]
fn word(draft: Draft, offset: usize) -> *mut u64 {
    member!(draft.buffer, scratch).cast::<u64>().wrapping_byte_add(offset)
}

#[inline(always)]
fn clear(draft: Draft, key: usize, words: u32) {
    (1..=words as usize).for_each(|index| set(word(draft, key + 8 * index), 0));
}

/// Returns zero if the event has no such step.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_step(draft: u32, index: u32, ts: u64) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    if step.action == action::NONE {
        return 0;
    }
    clear(draft, scratch::SERIES, setting!(budget.label_words));
    clear(draft, scratch::SPAN, setting!(budget.key_words));
    for position in 0..MAX_PIECES {
        if step.pieces[position].kind == piece::NONE {
            break;
        }
        // A record without a value is left out of a histogram, but not for lack of a label.
        if copy_piece(draft.index, index, position as u32) == 0
            && usize::from(step.pieces[position].to) >= scratch::SPAN
        {
            return 1;
        }
    }
    let value = get(word(draft, scratch::VALUE));
    match step.action {
        action::COUNT => {
            if let Some(count) = cell(draft, raw(&COUNTS), step) {
                atomic_add(count, 1);
            }
        }
        action::START => start(draft, step, ts),
        action::END => {
            if let Some(started) = end(draft, step) {
                let duration = ts.saturating_sub(started);
                measure(draft, step, duration, duration);
            }
        }
        action::MEASURE_SIGNED => measure(draft, step, value, (value as i64).max(0) as u64),
        _ => measure(draft, step, value, value),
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
        piece::THREAD => match Current::get().global_tid() {
            0 => set(to, u64::from(!draft.header().cpu) << 32),
            tid => set(to, tid.into()),
        },
        kind => {
            let offset = match kind {
                piece::TEXT => piece.offset,
                _ => piece.base.wrapping_add(bits as u16),
            };
            let from = draft.byte::<WINDOW>(draft.start() + usize::from(offset));
            let len = opaque(piece.len.into()).min(TEXT_LEN);
            // SAFETY: the scratch area has room for `TEXT_LEN` bytes after any piece's start.
            unsafe { bpf_probe_read_kernel_str(to.cast(), len as u32, from.cast()) };
        }
    }
    1
}

#[inline(always)]
fn lookup(map: *mut c_void, key: *mut u64) -> Option<*mut u64> {
    // SAFETY: the verifier checks the key's room.
    let value = unsafe { bpf_map_lookup_elem(map, key.cast()) };
    (!value.is_null()).then_some(value.cast())
}

#[inline(always)]
fn insert<T>(map: *mut c_void, key: *mut u64, value: *const T, flags: u32) {
    // SAFETY: the verifier checks the room of both.
    unsafe { bpf_map_update_elem(map, key.cast(), value.cast(), flags.into()) };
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
fn measure(draft: Draft, step: &Step, value: u64, size: u64) {
    if let Some(cell) = cell(draft, raw(&HISTOGRAMS), step) {
        atomic_add(cell, value as i64);
        atomic_add(cell.wrapping_add(1 + opaque(bucket(size)).min(BUCKETS - 1)), 1);
    }
}

#[inline(always)]
fn span_key(draft: Draft, step: &Step, depth: u64) -> *mut u64 {
    let key = word(draft, scratch::SPAN);
    set(key, u64::from(step.series) | depth << 32);
    key
}

/// A start is its time and then its labels. For a call, the entry at depth 0 holds the depth.
#[inline(always)]
fn start(draft: Draft, step: &Step, ts: u64) {
    let (starts, entry) = (raw(&STARTS), word(draft, scratch::SERIES));
    let mut depth = 0;
    if step.keeping == keeping::BY_CALL {
        let key = span_key(draft, step, 0);
        depth = lookup(starts, key).map_or(0, |depth| get(depth)) + 1;
        if depth > MAX_CALL_DEPTH {
            return;
        }
        set(entry, depth);
        insert(starts, key, entry, BPF_ANY);
    }
    set(entry, ts);
    let key = span_key(draft, step, depth);
    match lookup(starts, key) {
        Some(kept) => (0..=setting!(budget.label_words) as usize)
            .for_each(|index| set(kept.wrapping_add(index), get(entry.wrapping_add(index)))),
        None => insert(starts, key, entry, BPF_ANY),
    }
}

/// The time of this span's start. Its labels join the end's.
#[inline(always)]
fn end(draft: Draft, step: &Step) -> Option<u64> {
    let (starts, labels) = (raw(&STARTS), word(draft, scratch::SERIES));
    let mut depth = 0;
    if step.keeping == keeping::BY_CALL {
        let kept = lookup(starts, span_key(draft, step, 0))?;
        depth = get(kept);
        set(kept, depth.checked_sub(1)?);
    }
    let key = span_key(draft, step, depth);
    let kept = lookup(starts, key)?;
    let started = get(kept);
    for index in 1..=setting!(budget.label_words) as usize {
        let label = labels.wrapping_add(index);
        set(label, get(label) | get(kept.wrapping_add(index)));
    }
    set(kept, 0);
    if step.keeping == keeping::BY_KEY {
        // SAFETY: the verifier checks the key's room.
        unsafe { bpf_map_delete_elem(starts, key.cast()) };
    }
    (started != 0).then_some(started)
}
