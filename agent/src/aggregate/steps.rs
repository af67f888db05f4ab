//! Compiles series to the steps that the kernel takes, and reads its cells back.

use std::mem::offset_of;

use tripline_common::budget::{
    MAX_KEY_LEN, MAX_STEPS, Piece, Step, TEXT_LEN, action, keeping, piece, scratch,
};
use tripline_common::record::{COMM_LEN, HEADER_LEN, Header, padded};
use zerocopy::FromZeros;

use super::{Kind, Plan, Row, Series, is_integer, label_text};
use crate::decode::{Integer, Key, Value};
use crate::model::budget::{Aggregation, Cell};
use crate::model::catalog::{Place, TRACEPOINT_PREFIX, Type};
use crate::model::record::until_nul;
use crate::model::task_field::TaskField;
use crate::spans::Side;

const WORD: usize = size_of::<u64>();

pub fn is_signed(key: &Key) -> bool {
    matches!(key, Key::Field(_, field) if Integer::of(field).is_some_and(|it| it.signed))
}

/// `None` if the kernel cannot copy this value.
fn piece_of(key: &Key) -> Option<Piece> {
    let piece = |kind, offset: usize, len: usize| Piece {
        kind,
        offset: offset as u16,
        len: len as u8,
        ..Piece::new_zeroed()
    };
    let id = |offset| Piece { up: 32, down: 32, ..piece(piece::UNSIGNED, offset, WORD) };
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
    let located = |offset, base: usize| Piece {
        base: base as u16,
        ..piece(piece::LOCATED_TEXT, at(offset), TEXT_LEN)
    };
    let number = |offset: u16, shift: u8, width: u8| Piece {
        up: 64 - shift - width,
        down: 64 - width,
        payload_len: offset + u16::from((shift + width).div_ceil(8)),
        ..piece(if is_signed(key) { piece::SIGNED } else { piece::UNSIGNED }, at(offset), WORD)
    };
    Some(match (field.place, &field.ty) {
        (Place::Fixed { offset, size }, Type::Text) => {
            piece(piece::TEXT, at(offset), (usize::from(size) + 1).min(TEXT_LEN))
        }
        (Place::DataLoc { offset }, Type::Text) => located(offset, HEADER_LEN - TRACEPOINT_PREFIX),
        (Place::RelLoc { offset }, Type::Text) => located(offset, at(offset) + 4),
        _ if !is_integer(key) => return None,
        (Place::Fixed { offset, size }, _) => number(offset, 0, 8 * size as u8),
        (Place::Bits { offset, shift, width }, _) => number(offset, shift, width),
        _ => return None,
    })
}

/// Places pieces one after another behind the first word of a key, and raises `longest`.
fn lay_out(pieces: &mut [Piece], key: usize, longest: &mut usize) -> Option<()> {
    let mut len = 0;
    for piece in pieces {
        piece.to = (key + WORD + len) as u16;
        len += padded(piece.len.into());
    }
    *longest = len.max(*longest);
    (len <= MAX_KEY_LEN).then_some(())
}

impl Series {
    fn label_pieces(&self, longest: &mut usize) -> Option<Vec<Piece>> {
        let pieces = self.labels.iter().map(|label| piece_of(&label.key));
        let mut pieces = pieces.collect::<Option<Vec<_>>>()?;
        lay_out(&mut pieces, scratch::SERIES, longest).map(|()| pieces)
    }

    /// The kernel counts each event's hits in any case.
    pub fn is_in_the_books(&self) -> bool {
        self.is_count() && self.labels.is_empty()
    }
}

/// The keys of a span's two ends, in the same places.
fn span_keys(sides: [&Side; 2], longest: &mut usize) -> Option<[Vec<Piece>; 2]> {
    let [start, end] = sides.map(|side| match &side.keys[..] {
        [] => Some(vec![Piece { kind: piece::THREAD, len: WORD as u8, ..Piece::new_zeroed() }]),
        keys => keys.iter().map(piece_of).collect(),
    });
    let (mut start, mut end) = (start?, end?);
    let mut rooms = start.clone();
    rooms.iter_mut().zip(&end).for_each(|(room, other)| room.len = room.len.max(other.len));
    lay_out(&mut rooms, scratch::SPAN, longest)?;
    for pieces in [&mut start, &mut end] {
        pieces.iter_mut().zip(&rooms).for_each(|(piece, room)| piece.to = room.to);
    }
    Some([start, end])
}

impl Plan {
    /// `None` if only the stream has what some series needs.
    pub fn for_kernel(&self) -> Option<Aggregation> {
        if self.narrowed {
            return None;
        }
        let (max_series, alone) = (self.wanted.max_series, self.wanted.alone);
        let mut all = Aggregation { max_series, alone, ..Aggregation::default() };
        for (number, series) in (0..).zip(&self.series).filter(|(_, it)| !it.is_in_the_books()) {
            let mut labels = series.label_pieces(&mut all.labels_len)?;
            let mut add = |event: usize, action, keeping, pieces: &[Piece]| {
                let mut step = Step { series: number, action, keeping, ..Step::new_zeroed() };
                step.pieces.get_mut(..pieces.len())?.copy_from_slice(pieces);
                let steps = all.steps.entry(self.events[event].clone()).or_default();
                steps.push(step);
                (steps.len() <= MAX_STEPS as usize).then_some(())
            };
            match &series.kind {
                &Kind::Count { event } => add(event, action::COUNT, 0, &labels)?,
                Kind::Field { event, key, .. } => {
                    labels.push(Piece { to: scratch::VALUE as u16, ..piece_of(key)? });
                    let action =
                        if is_signed(key) { action::MEASURE_SIGNED } else { action::MEASURE };
                    add(*event, action, 0, &labels)?;
                }
                Kind::Span(rule) => {
                    let mut pieces = span_keys([&rule.start, &rule.end], &mut all.key_len)?;
                    for (label, piece) in series.labels.iter().zip(labels) {
                        pieces[usize::from(label.at_end)].push(piece);
                    }
                    let keeping = match (rule.nests, rule.start.keys.is_empty()) {
                        (true, _) => keeping::BY_CALL,
                        (false, true) => keeping::BY_THREAD,
                        (false, false) => keeping::BY_KEY,
                    };
                    // The end comes first, so that one event can close a span and open the next.
                    add(rule.end.event.into(), action::END, keeping, &pieces[1])?;
                    add(rule.start.event.into(), action::START, keeping, &pieces[0])?;
                }
            }
            if series.is_count() { &mut all.counts } else { &mut all.histograms }.push(number);
        }
        Some(all)
    }

    pub fn row_of(&self, cell: Cell) -> Row {
        let series = &self.series[cell.series as usize];
        let labels = cell.labels.map(|bytes| {
            let pieces = series.label_pieces(&mut 0).unwrap_or_default();
            let text = |(label, piece): (&super::Label, Piece)| {
                let bytes = &bytes[usize::from(piece.to) - WORD..][..piece.len.into()];
                let word = bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
                label_text(match (piece.kind, &label.key) {
                    (piece::SIGNED, _) => Value::Signed(word as i64),
                    (_, Key::Field(_, it)) if it.ty == Type::Pointer => Value::Pointer(word),
                    (_, Key::Field(_, it)) if it.ty == Type::Bool => Value::Bool(word != 0),
                    (piece::UNSIGNED, _) => Value::Unsigned(word),
                    _ => Value::Text { bytes: until_nul(bytes), cut: false },
                })
            };
            series.labels.iter().zip(pieces).map(text).collect()
        });
        Row { series: cell.series as usize, labels, words: cell.words }
    }
}
