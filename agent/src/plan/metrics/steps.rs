//! Compiles series to the steps that the kernel takes, and reads its cells back.

use tripline_common::aggregation::{StepPiece, TEXT_LEN, UNREADABLE_TEXT, action, piece, scratch};
use tripline_stream::decode::{Key, Value};
use tripline_stream::model::catalog::Type;
use tripline_stream::model::record::until_nul;
use zerocopy::FromZeros;

use super::pieces::{WORD, add_step, is_signed, lay_out, piece_of};
use super::{
    MetricsPlan, Series, SeriesKind, SeriesLabel, SeriesRow, cut_label, label_text, pairing,
    variant_name,
};
use crate::plan::aggregation::{Aggregation, Cell};
use crate::plan::event::PlannedEvent;

impl Series {
    fn label_pieces(&self, longest: &mut usize) -> Option<Vec<StepPiece>> {
        let (kind, len) = (piece::SECTION_TEXT, (TEXT_LEN + WORD) as u8);
        let pieces = self.labels.iter().map(|label| match label.string_argument() {
            Some(base) => Some(StepPiece { kind, base, len, ..StepPiece::new_zeroed() }),
            None => piece_of(&label.key),
        });
        let mut pieces = pieces.collect::<Option<Vec<_>>>()?;
        pieces.iter().all(|piece| piece.kind != piece::BYTES).then_some(())?;
        lay_out(&mut pieces, scratch::SERIES, longest).map(|()| pieces)
    }

    /// Whether it only counts an event's hits, which the kernel does in any case.
    pub fn is_hit_count(&self) -> bool {
        self.is_count() && self.labels.is_empty() && !self.awaits_strings
    }
}

impl MetricsPlan {
    /// Compiles the series for the kernel. Returns `None` if only the stream has what one of them
    /// needs.
    pub fn for_kernel(&self, events: &[PlannedEvent]) -> Option<Aggregation> {
        if self.by_path {
            return None;
        }
        let (max_series, alone) = (self.wanted.max_series, self.wanted.alone);
        let defers = self.awaits_strings();
        let mut all = Aggregation { max_series, alone, defers, ..Aggregation::default() };
        for (number, series) in (0..).zip(&self.series).filter(|(_, series)| !series.is_hit_count())
        {
            let mut labels = series.label_pieces(&mut all.labels_len)?;
            match &series.kind {
                SeriesKind::Count { .. } => {
                    add_step(&mut all, &series.name, (number, action::COUNT, 0), &labels)?
                }
                SeriesKind::Field { key, .. } => {
                    labels.push(StepPiece { to: scratch::VALUE as u16, ..piece_of(key)? });
                    let action =
                        if is_signed(key) { action::MEASURE_SIGNED } else { action::MEASURE };
                    add_step(&mut all, &series.name, (number, action, 0), &labels)?;
                }
                SeriesKind::Span(rule) => {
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

    pub fn row_of(&self, cell: Cell) -> SeriesRow {
        let series = &self.series[cell.series as usize];
        let labels = cell.labels.map(|bytes| {
            let pieces = series.label_pieces(&mut 0).unwrap_or_default();
            let text = |(label, piece): (&SeriesLabel, StepPiece)| {
                let bytes =
                    &bytes[usize::from(piece.to) - scratch::SERIES - WORD..][..piece.len.into()];
                let word = bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
                label_text(match (piece.kind, &label.key) {
                    (_, key) if let Some(name) = variant_name(key, word as i64) => name,
                    (piece::SIGNED, _) => Value::Signed(word as i64),
                    (_, Key::Field(_, field)) if field.ty == Type::Pointer => Value::Pointer(word),
                    (_, Key::Field(_, field)) if field.ty == Type::Bool => Value::Bool(word != 0),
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
        SeriesRow { series: cell.series as usize, labels, words: cell.words }
    }
}
