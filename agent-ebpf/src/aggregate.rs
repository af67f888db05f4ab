//! Counts and histograms by label, and the spans that feed them.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::helpers::generated::{
    bpf_map_delete_elem, bpf_map_lookup_elem, bpf_map_update_elem, bpf_probe_read_kernel,
    bpf_probe_read_kernel_str,
};
use tripline_common::budget::{
    BUCKETS, Histogram, MAX_PIECES, START_IS_RECORDED, Step, TEXT_LEN, action, bucket, piece,
    scratch, step_flag,
};
use tripline_common::filter::Machine;
use tripline_common::record::flag;
use tripline_common::shared::WINDOW;

use crate::asm::{atomic_add, opaque};
use crate::draft::Draft;
use crate::maps::{COUNTS, HISTOGRAMS, STARTS, STEPS, raw};
use crate::memory::{get, member, set};

/// Bits of what [`close_span`] returns.
pub mod closed {
    /// The event has such a step.
    pub const STEP: u32 = 1;
    /// The hit is the end of a span.
    pub const END: u32 = 1 << 1;
    /// It closed a span whose start is in the stream.
    pub const RECORDED: u32 = 1 << 2;
    /// The event is traced only for the hits that end spans.
    pub const ONLY_ENDS: u32 = 1 << 3;
}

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

/// Whether a hit with these flags opens the span that a step starts.
#[inline(always)]
fn opens(step: &Step, flags: u16) -> bool {
    let is_of_subject = step.flags & step_flag::OF_SUBJECT != 0;
    let outside = if is_of_subject { flag::SUBJECT_OUTSIDE } else { flag::TASK_OUTSIDE };
    flags & (flag::REJECTED | outside) == 0
}

/// Runs for every hit, whatever its filter and the scope say, since an end that is passed over
/// would leave its start to pair with another. A start that opens nothing closes its key too.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn close_span(draft: u32, index: u32, ts: u64) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let (flags, has) = (draft.header().flags, |bit: u16| step.flags & bit != 0);
    let is_rejected = flags & flag::REJECTED != 0;
    let is_end = match step.action {
        action::NONE => return 0,
        action::END => true,
        action::START if !opens(step, flags) => false,
        _ => return closed::STEP,
    };
    let found = closed::STEP | if has(step_flag::ONLY_ENDS) { closed::ONLY_ENDS } else { 0 };
    if has(step_flag::CHOSEN_HITS) && (is_rejected || flags & flag::OUTSIDE == flag::OUTSIDE) {
        return found;
    } else if has(step_flag::UNKEYED) {
        return found | closed::RECORDED;
    } else if gather(draft.index, index) == 0 {
        return found;
    }
    let Some(started) = take_start(draft, step) else { return found };
    let since = started & !START_IS_RECORDED;
    if is_end
        && has(step_flag::MEASURED)
        && (!is_rejected || has(step_flag::UNFILTERED_END))
        && since != 0
    {
        let duration = ts.saturating_sub(since);
        measure(draft, step, duration, duration);
    }
    let recorded = if started & START_IS_RECORDED != 0 { closed::RECORDED } else { 0 };
    found | recorded | if is_end { closed::END } else { 0 }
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
        action::START => step.flags & step_flag::UNKEYED == 0 && opens(step, draft.header().flags),
        _ => true,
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
        action::START => {
            // A start is its time and then its labels.
            let entry = word(draft, scratch::SERIES);
            set(entry, start);
            insert(raw(&STARTS), span_key(draft, step), entry, BPF_ANY);
        }
        action::MEASURE_SIGNED => measure(draft, step, value, (value as i64).max(0) as u64),
        _ => measure(draft, step, value, value),
    }
    1
}

/// Copies a step's values to the scratch area. Returns zero if the record lacks a key or the number
/// to measure; a label may be missing.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn gather(draft: u32, index: u32) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    clear(draft, scratch::SERIES, setting!(budget.label_words));
    clear(draft, scratch::SPAN, setting!(budget.key_words));
    for position in 0..MAX_PIECES {
        if step.pieces[position].kind == piece::NONE {
            break;
        }
        if copy_piece(draft.index, index, position as u32) == 0
            && usize::from(step.pieces[position].to) >= scratch::SPAN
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
            let offset = match kind {
                piece::LOCATED_TEXT => piece.base.wrapping_add(bits as u16),
                _ => piece.offset,
            };
            let from = draft.byte::<WINDOW>(draft.start() + usize::from(offset));
            let len = opaque(piece.len.into()).min(TEXT_LEN);
            // SAFETY: the scratch area has room for `TEXT_LEN` bytes after any piece's start.
            unsafe {
                match kind {
                    piece::BYTES => bpf_probe_read_kernel(to.cast(), len as u32, from.cast()),
                    _ => bpf_probe_read_kernel_str(to.cast(), len as u32, from.cast()),
                }
            };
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
fn span_key(draft: Draft, step: &Step) -> *mut u64 {
    let key = word(draft, scratch::SPAN);
    set(key, step.series.into());
    key
}

/// Removes this span's start, and returns its time. Its labels join the end's.
#[inline(always)]
fn take_start(draft: Draft, step: &Step) -> Option<u64> {
    let (starts, key) = (raw(&STARTS), span_key(draft, step));
    let kept = lookup(starts, key)?;
    let started = get(kept);
    for index in 1..=setting!(budget.label_words) as usize {
        let label = word(draft, scratch::SERIES).wrapping_add(index);
        set(label, get(label) | get(kept.wrapping_add(index)));
    }
    // SAFETY: the verifier checks the key's room.
    unsafe { bpf_map_delete_elem(starts, key.cast()) };
    Some(started)
}
