//! Copies the values that an aggregation step needs from a record to its buffer's scratch area.

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_kernel_str};
use tripline_common::aggregation::{
    AggregationStep, MAX_DIGESTED_LEN, MAX_PIECES, TEXT_LEN, UNREADABLE_TEXT, digest, piece,
    scratch,
};
use tripline_common::filter::{Machine, text_section};
use tripline_common::shared::WINDOW;

use crate::asm::opaque;
use crate::map_ptr::{MapPtr, get, member, set};
use crate::maps::STEPS;
use crate::record::draft::Draft;

/// Old kernels verify a global function even if nothing calls it; this keeps that short.
#[inline(always)]
pub fn find(draft: u32, step: u32) -> Option<(Draft, &'static AggregationStep)> {
    if setting!(aggregation.steps) == 0 {
        return None;
    }
    Some((Draft::at(draft)?, STEPS.get(step)?))
}

#[inline(always)]
pub fn word(draft: Draft, offset: usize) -> MapPtr<u64> {
    member!(draft.buffer, scratch).cast::<u64>().byte_offset(offset)
}

#[inline(always)]
pub fn clear(draft: Draft, key: usize, words: u32) {
    (1..=words as usize).for_each(|index| set(word(draft, key + 8 * index), 0));
}

/// Copies a step's values to the scratch area. Returns zero if the record lacks a key or the number
/// to measure; a label may be missing.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn gather(draft: u32, index: u32) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    clear(draft, scratch::SERIES, setting!(aggregation.label_words));
    clear(draft, scratch::SPAN, setting!(aggregation.key_words));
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

/// Copies one of a step's values. Returns zero if the record lacks it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_piece(draft: u32, index: u32, position: u32) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let Some(piece) = step.pieces.get(opaque(position as usize)) else { return 0 };
    if member!(draft.header(), payload_len).read() < piece.payload_len {
        return 0;
    }
    let to = word(draft, opaque(piece.to.into()) & (scratch::REACH - 8));
    let bits = draft.word(piece.offset.into());
    let (top, down) = (bits << (piece.up % 64), piece.down % 64);
    match piece.kind {
        piece::UNSIGNED => set(to, top >> down),
        piece::SIGNED => set(to, (top as i64 >> down) as u64),
        piece::THREAD if member!(draft.header(), tid).read() != 0 => {
            set(to, member!(draft.header(), tid).read().into())
        }
        piece::THREAD | piece::TASK => set(to, get(member!(draft.buffer, task))),
        kind => {
            let room = usize::from(piece.len);
            let (offset, whole, room) = match kind {
                piece::LOCATED_TEXT => {
                    (piece.base.wrapping_add(bits as u16), (bits >> 16) as u16, room)
                }
                piece::SECTION_TEXT => {
                    let found = text_section(
                        &draft,
                        member!(draft.header(), payload_len).read(),
                        piece.base,
                    );
                    let Some((offset, len, _)) = found else {
                        set(to.byte_offset(TEXT_LEN), UNREADABLE_TEXT.into());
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
                    piece::BYTES => bpf_probe_read_kernel(to.raw(), len as u32, from.raw()),
                    _ => bpf_probe_read_kernel_str(to.raw(), len as u32, from.raw()),
                }
            };
            if copied == TEXT_LEN as i64 && usize::from(piece.len) > TEXT_LEN {
                let digest = digest_text(draft.index, offset.into(), whole.into());
                set(to.byte_offset(TEXT_LEN), digest);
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

/// Adds one stride of a string to its digest. The result has bit 32 set at the string's end.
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
