//! The steps by which the kernel follows a span: to measure it, or so that the stream has every hit
//! that closes one, whatever the filters and the scope leave out.

use tripline_common::aggregation::{MAX_HELD_LEN, StepPiece, action, piece, scratch, step_flag};
use tripline_stream::spans::{Kind, Rule, Selecting, Side};
use zerocopy::FromZeros;

use super::Error;
use super::pieces::{WORD, add_step, lay_out, piece_of};
use crate::plan::aggregation::Aggregation;
use crate::plan::event::PlannedEvent;

/// Spans that are followed but not measured are numbered from here, above every series.
const FIRST_UNMEASURED: u32 = 1 << 31;
/// This is more than the stream's pairer holds, so that the kernel forgets no start that it still
/// has.
const MAX_KEYED_SPANS: u32 = 128 << 10;
/// The room for a held start with no stack or details. It fits a system call with a path of 150
/// bytes.
const PLAIN_HELD_LEN: usize = 256;

/// The keys of a span's two ends, in the same places.
fn keys(rule: &Rule, longest: &mut usize) -> Option<[Vec<StepPiece>; 2]> {
    let kind = match rule.kind {
        Kind::NestedFunction => return None,
        Kind::Exec => piece::TASK,
        _ => piece::THREAD,
    };
    let pieces = |side: &Side| match &side.keys[..] {
        [] => Some(vec![StepPiece { kind, len: WORD as u8, ..StepPiece::new_zeroed() }]),
        keys => keys.iter().map(piece_of).collect(),
    };
    let (mut start, mut end) = (pieces(&rule.start)?, pieces(&rule.end)?);
    let mut rooms = start.clone();
    rooms.iter_mut().zip(&end).for_each(|(room, other)| room.len = room.len.max(other.len));
    lay_out(&mut rooms, scratch::SPAN, longest)?;
    for pieces in [&mut start, &mut end] {
        pieces.iter_mut().zip(&rooms).for_each(|(piece, room)| piece.to = room.to);
    }
    Some([start, end])
}

fn add_steps(
    all: &mut Aggregation,
    (rule, events): (&Rule, &[PlannedEvent]),
    (series, mut flags): (u32, u16),
    [at_start, at_end]: [Vec<StepPiece>; 2],
) -> Option<()> {
    if rule.kind == Kind::Final {
        return Some(());
    }
    let [start, end] = [&rule.start, &rule.end].map(|side| &events[usize::from(side.event)]);
    flags |= match rule.selecting() {
        Selecting::BothEnds => 0,
        Selecting::Start => step_flag::UNFILTERED_END,
        Selecting::Hits => step_flag::CHOSEN_HITS,
    } | if rule.subject.is_some() { step_flag::OF_SUBJECT } else { 0 };
    flags |= if rule.kind == Kind::Function { step_flag::OF_CALL } else { 0 };
    if start.span.is_held && flags & step_flag::UNKEYED == 0 {
        let len = if start.span.is_large { MAX_HELD_LEN } else { PLAIN_HELD_LEN };
        (flags, all.held_len) = (flags | step_flag::HELD, all.held_len.max(len));
    }
    let only_ends = end.span.only_ends && flags & step_flag::UNKEYED == 0;
    let end_flags = flags | if only_ends { step_flag::ONLY_ENDS } else { 0 };
    // The end comes first, so that one event can close a span and open the next.
    add_step(all, &end.ty.name, (series, action::END, end_flags), &at_end)?;
    add_step(all, &start.ty.name, (series, action::START, flags), &at_start)?;
    all.spans.push(rule.name.clone());
    Some(())
}

/// Adds a span whose durations go into a series. `labels` are those of its start and of its end.
pub fn measure(
    all: &mut Aggregation,
    span: (&Rule, &[PlannedEvent]),
    series: u32,
    labels: [Vec<StepPiece>; 2],
) -> Option<()> {
    let mut pieces = keys(span.0, &mut all.key_len)?;
    pieces.iter_mut().zip(labels).for_each(|(pieces, labels)| pieces.extend(labels));
    add_steps(all, span, (series, step_flag::MEASURED), pieces)
}

/// Adds those of these spans that the kernel does not measure already.
pub fn follow(all: &mut Aggregation, rules: &[Rule], events: &[PlannedEvent]) -> Result<(), Error> {
    for (series, rule) in (FIRST_UNMEASURED..).zip(rules) {
        if rule.kind == Kind::Between && !rule.start.keys.is_empty() && !all.alone {
            all.max_open = MAX_KEYED_SPANS;
        }
        if all.spans.contains(&rule.name) {
            continue;
        }
        // A watchpoint's fields may not be known until its command has started.
        let is_settled = |side: &Side| !events[usize::from(side.event)].span.is_unsettled;
        let mut key_len = all.key_len;
        let (flags, pieces) = match keys(rule, &mut key_len) {
            Some(pieces) if is_settled(&rule.start) && is_settled(&rule.end) => {
                all.key_len = key_len;
                (0, pieces)
            }
            _ => (step_flag::UNKEYED, Default::default()),
        };
        add_steps(all, (rule, events), (series, flags), pieces)
            .ok_or_else(|| Error::TooManySteps(rule.name.clone()))?;
    }
    Ok(())
}
