//! Builds a step for the kernel out of pieces, each of which copies one value of a hit into a key.

use std::mem::offset_of;

use tripline_common::aggregation::{
    AggregationStep, MAX_KEY_LEN, MAX_STEPS, StepPiece, TEXT_LEN, piece,
};
use tripline_common::record::{COMM_LEN, HEADER_LEN, Header, padded};
use tripline_stream::decode::{Integer, Key};
use tripline_stream::model::catalog::{Place, TRACEPOINT_PREFIX, Type};
use tripline_stream::model::task_field::TaskField;
use zerocopy::FromZeros;

use super::is_integer;
use crate::plan::aggregation::Aggregation;

pub const WORD: usize = size_of::<u64>();

pub fn is_signed(key: &Key) -> bool {
    matches!(key, Key::Field(_, field) if Integer::of(field).is_some_and(|integer| integer.signed))
}

/// The piece that copies a key's value, or `None` if the kernel cannot copy it.
pub fn piece_of(key: &Key) -> Option<StepPiece> {
    let piece = |kind, offset: usize, len: usize| StepPiece {
        kind,
        offset: offset as u16,
        len: len as u8,
        ..StepPiece::new_zeroed()
    };
    // The kernel reads a word, and shifts it `up` and then `down` to keep only the value's bits.
    let id = |offset| StepPiece { up: 32, down: 32, ..piece(piece::UNSIGNED, offset, WORD) };
    let field = match key {
        Key::Task(TaskField::Pid) => return Some(id(offset_of!(Header, pid))),
        Key::Task(TaskField::Tid) => return Some(id(offset_of!(Header, tid))),
        Key::Task(TaskField::Uid) => return Some(id(offset_of!(Header, uid))),
        Key::Task(TaskField::Cpu) => return Some(id(offset_of!(Header, cpu))),
        Key::Task(TaskField::Comm) => {
            return Some(piece(piece::TEXT, offset_of!(Header, comm), COMM_LEN));
        }
        Key::Field(_, field) => field,
    };
    let at = |offset: u16| HEADER_LEN + usize::from(offset);
    let located = |offset, base: usize| StepPiece {
        base: base as u16,
        ..piece(piece::LOCATED_TEXT, at(offset), TEXT_LEN + WORD)
    };
    let number = |offset: u16, shift: u8, width: u8| StepPiece {
        up: 64 - shift - width,
        down: 64 - width,
        payload_len: offset + u16::from((shift + width).div_ceil(8)),
        ..piece(if is_signed(key) { piece::SIGNED } else { piece::UNSIGNED }, at(offset), WORD)
    };
    Some(match (field.place, &field.ty) {
        (Place::Fixed { offset, size }, Type::Text) => {
            let len =
                if usize::from(size) < TEXT_LEN { usize::from(size) + 1 } else { TEXT_LEN + WORD };
            StepPiece { base: size, ..piece(piece::TEXT, at(offset), len) }
        }
        (Place::DataLoc { offset }, Type::Text) => located(offset, HEADER_LEN - TRACEPOINT_PREFIX),
        (Place::RelLoc { offset }, Type::Text) => located(offset, at(offset) + 4),
        (Place::Fixed { offset, size }, Type::Array { .. }) if usize::from(size) <= TEXT_LEN => {
            piece(piece::BYTES, at(offset), size.into())
        }
        _ if !is_integer(key) => return None,
        (Place::Fixed { offset, size }, _) => number(offset, 0, 8 * size as u8),
        (Place::Bits { offset, shift, width }, _) => number(offset, shift, width),
        _ => return None,
    })
}

/// Places pieces one after another behind the first word of a key, and raises `longest`.
pub fn lay_out(pieces: &mut [StepPiece], key: usize, longest: &mut usize) -> Option<()> {
    let mut len = 0;
    for piece in pieces {
        piece.to = (key + WORD + len) as u16;
        len += padded(piece.len.into());
    }
    *longest = len.max(*longest);
    (len <= MAX_KEY_LEN).then_some(())
}

/// Adds a step to an event's. Returns `None` if the event has too many steps, or the step too many
/// pieces.
pub fn add_step(
    all: &mut Aggregation,
    event: &str,
    (series, action, flags): (u32, u16, u16),
    pieces: &[StepPiece],
) -> Option<()> {
    let mut step = AggregationStep { series, action, flags, ..AggregationStep::new_zeroed() };
    step.pieces.get_mut(..pieces.len())?.copy_from_slice(pieces);
    let steps = all.steps.entry(event.into()).or_default();
    steps.push(step);
    (steps.len() <= MAX_STEPS as usize).then_some(())
}
