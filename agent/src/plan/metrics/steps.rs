//! Compiles series to the steps that the kernel takes, and reads its cells back.

use std::mem::offset_of;

use tripline_common::budget::{
    MAX_KEY_LEN, MAX_STEPS, Piece, Step, TEXT_LEN, UNREADABLE_TEXT, action, piece, scratch,
};
use tripline_common::record::{COMM_LEN, HEADER_LEN, Header, padded};
use tripline_stream::decode::{Integer, Key, Value};
use tripline_stream::model::catalog::{Place, TRACEPOINT_PREFIX, Type};
use tripline_stream::model::record::until_nul;
use tripline_stream::model::task_field::TaskField;
use zerocopy::FromZeros;

use super::{Kind, Plan, Row, Series, cut_label, is_integer, label_text, pairing, variant_name};
use crate::plan::aggregation::{Aggregation, Cell};
use crate::plan::event::PlannedEvent;

pub const WORD: usize = size_of::<u64>();

pub fn is_signed(key: &Key) -> bool {
    matches!(key, Key::Field(_, field) if Integer::of(field).is_some_and(|it| it.signed))
}

/// `None` if the kernel cannot copy this value.
pub fn piece_of(key: &Key) -> Option<Piece> {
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
        ..piece(piece::LOCATED_TEXT, at(offset), TEXT_LEN + WORD)
    };
    let number = |offset: u16, shift: u8, width: u8| Piece {
        up: 64 - shift - width,
        down: 64 - width,
        payload_len: offset + u16::from((shift + width).div_ceil(8)),
        ..piece(if is_signed(key) { piece::SIGNED } else { piece::UNSIGNED }, at(offset), WORD)
    };
    Some(match (field.place, &field.ty) {
        (Place::Fixed { offset, size }, Type::Text) => {
            let len =
                if usize::from(size) < TEXT_LEN { usize::from(size) + 1 } else { TEXT_LEN + WORD };
            Piece { base: size, ..piece(piece::TEXT, at(offset), len) }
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
pub fn lay_out(pieces: &mut [Piece], key: usize, longest: &mut usize) -> Option<()> {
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
        let (kind, len) = (piece::SECTION_TEXT, (TEXT_LEN + WORD) as u8);
        let pieces = self.labels.iter().map(|label| match label.string_argument() {
            Some(base) => Some(Piece { kind, base, len, ..Piece::new_zeroed() }),
            None => piece_of(&label.key),
        });
        let mut pieces = pieces.collect::<Option<Vec<_>>>()?;
        pieces.iter().all(|piece| piece.kind != piece::BYTES).then_some(())?;
        lay_out(&mut pieces, scratch::SERIES, longest).map(|()| pieces)
    }

    /// The kernel counts each event's hits in any case.
    pub fn is_hit_count(&self) -> bool {
        self.is_count() && self.labels.is_empty() && !self.awaits_strings
    }
}

/// `None` if the event has too many steps, or the step too many pieces.
pub fn add_step(
    all: &mut Aggregation,
    event: &str,
    (series, action, flags): (u32, u16, u16),
    pieces: &[Piece],
) -> Option<()> {
    let mut step = Step { series, action, flags, ..Step::new_zeroed() };
    step.pieces.get_mut(..pieces.len())?.copy_from_slice(pieces);
    let steps = all.steps.entry(event.into()).or_default();
    steps.push(step);
    (steps.len() <= MAX_STEPS as usize).then_some(())
}

impl Plan {
    /// `None` if only the stream has what some series needs.
    pub fn for_kernel(&self, events: &[PlannedEvent]) -> Option<Aggregation> {
        if self.by_path {
            return None;
        }
        let (max_series, alone) = (self.wanted.max_series, self.wanted.alone);
        let defers = self.awaits_strings();
        let mut all = Aggregation { max_series, alone, defers, ..Aggregation::default() };
        for (number, series) in (0..).zip(&self.series).filter(|(_, it)| !it.is_hit_count()) {
            let mut labels = series.label_pieces(&mut all.labels_len)?;
            match &series.kind {
                Kind::Count { .. } => {
                    add_step(&mut all, &series.name, (number, action::COUNT, 0), &labels)?
                }
                Kind::Field { key, .. } => {
                    labels.push(Piece { to: scratch::VALUE as u16, ..piece_of(key)? });
                    let action =
                        if is_signed(key) { action::MEASURE_SIGNED } else { action::MEASURE };
                    add_step(&mut all, &series.name, (number, action, 0), &labels)?;
                }
                Kind::Span(rule) => {
                    // Only a span's start can be deferred.
                    if events[usize::from(rule.end.event)].has_string_arguments()
                        && (defers || series.labels.iter().any(|label| label.at_end))
                    {
                        return None;
                    }
                    let mut by_end: [Vec<_>; 2] = Default::default();
                    for (label, piece) in series.labels.iter().zip(labels) {
                        // The record's own task is not the one that the span belongs to.
                        (rule.subject.is_none() || !matches!(label.key, Key::Task(_)))
                            .then_some(())?;
                        by_end[usize::from(label.at_end)].push(piece);
                    }
                    pairing::measure(&mut all, (rule, events), number, by_end)?;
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
                let bytes =
                    &bytes[usize::from(piece.to) - scratch::SERIES - WORD..][..piece.len.into()];
                let word = bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
                label_text(match (piece.kind, &label.key) {
                    (_, key) if let Some(name) = variant_name(key, word as i64) => name,
                    (piece::SIGNED, _) => Value::Signed(word as i64),
                    (_, Key::Field(_, it)) if it.ty == Type::Pointer => Value::Pointer(word),
                    (_, Key::Field(_, it)) if it.ty == Type::Bool => Value::Bool(word != 0),
                    (piece::UNSIGNED, _) => Value::Unsigned(word),
                    _ => {
                        let digest = bytes.get(TEXT_LEN..).and_then(<[u8]>::first_chunk);
                        match digest.copied().map_or(0, u32::from_ne_bytes) {
                            UNREADABLE_TEXT => Value::Unknown,
                            digest => return cut_label(until_nul(bytes), digest),
                        }
                    }
                })
            };
            series.labels.iter().zip(pieces).map(text).collect()
        });
        Row { series: cell.series as usize, labels, words: cell.words }
    }
}
