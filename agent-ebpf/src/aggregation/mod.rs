//! In-kernel aggregation: counts, histograms and spans. An event has a list of steps, each of which
//! adds a hit to one series, or starts or ends one span.

pub mod gather;
pub mod open_spans;
pub mod series;

use tripline_common::aggregation::{MAX_STEPS, START_IS_RECORDED, action, scratch, step_flag};
use tripline_common::record::{flag, meta};

use self::gather::{find, gather, word};
use self::open_spans::{close_span, closed, held, hold_start, open_span, opens};
use self::series::{count, measure};
use crate::cpu::now;
use crate::map_ptr::{get, member};
use crate::record::draft::Draft;

/// Whether the count of an event's hits is all that anyone wants.
#[inline(always)]
pub fn needs_no_record(filter: u16) -> bool {
    setting!(aggregation.unrecorded) != 0 && setting!(aggregation.steps) == 0 && filter == 0
}

/// Leaves a hit for the agent to aggregate, if the call's exit may yet supply one of its strings.
#[inline(always)]
pub fn defer_if_unread(draft: Draft) {
    if setting!(aggregation.defers) != 0 && draft.flags() & flag::REREAD_DUE != 0 {
        draft.add_flags(flag::DEFERRED);
    }
}

/// Whether the agent needs this record for the metrics, so that nothing may shed it.
#[inline(always)]
pub fn is_for_metrics(draft: Draft) -> bool {
    let header = draft.header();
    setting!(aggregation.defers) != 0
        && (member!(header, flags).read() & (flag::DEFERRED | flag::ENDS_DEFERRED) != 0
            || member!(header, event).read() == meta::REREAD)
}

/// Whether hits that are filtered or outside the scope may still close spans.
#[inline(always)]
pub fn follows_spans() -> bool {
    setting!(aggregation.spans) != 0
}

/// The hit's time, unless nothing needs it.
#[inline(always)]
pub fn timestamp() -> u64 {
    let is_silent = setting!(aggregation.unrecorded) != 0 && setting!(aggregation.defers) == 0;
    if is_silent && !follows_spans() { 0 } else { now() }
}

/// What becomes of a hit where spans are followed. With no bit, it is forgotten.
pub mod fate {
    pub const HIT: u32 = 1;
    pub const FILTERED: u32 = 1 << 1;
    /// Its record is sent all the same, since the stream has a start that it closes.
    pub const SPAN_ONLY: u32 = 1 << 2;
    /// Beside `HIT`, as in [`closed`](crate::aggregation::open_spans::closed).
    pub const SHORT: u32 = super::closed::SHORT;
    pub const UNLIMITED: u32 = super::closed::UNLIMITED;
}

/// Closes the spans that this hit ends or replaces. Returns bits from [`fate`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn close_spans(draft: u32, event: u32, ts: u64) -> u32 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let mut all = 0;
    for step in 0..setting!(aggregation.steps) {
        match close_span(draft.index, event * MAX_STEPS + step, ts) {
            0 => break,
            closed => all |= closed,
        }
    }
    let (header, has) = (draft.header(), |bit: u32| all & bit != 0);
    let is_outside = member!(header, flags).read() & flag::OUTSIDE == flag::OUTSIDE;
    let is_wanted = if has(closed::ONLY_ENDS) { has(closed::END) } else { !is_outside };
    if is_wanted && member!(header, flags).read() & flag::REJECTED == 0 {
        return fate::HIT | all & (fate::SHORT | fate::UNLIMITED);
    }
    // Nothing will read its strings again.
    let flags = member!(header, flags).read() & !(flag::REREAD_DUE | flag::DEFERRED);
    member!(header, event).write(event as u16 + meta::SPAN_ONLY);
    member!(header, flags).write(flags);
    (if is_wanted || !is_outside { fate::FILTERED } else { 0 })
        | if has(closed::RECORDED) && setting!(aggregation.unrecorded) == 0 || is_for_metrics(draft)
        {
            fate::SPAN_ONLY
        } else {
            0
        }
}

/// Says whether the kernel keeps this finished record until its span proves long enough.
#[inline(always)]
pub fn holds(draft: Draft, event: u16) -> bool {
    setting!(aggregation.held_len) != 0 && hold(draft.index, event.into()) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hold(draft: u32, event: u32) -> u32 {
    for step in 0..setting!(aggregation.steps) {
        match hold_start(draft, event * MAX_STEPS + step) {
            held::STEP => {}
            outcome => return outcome & held::HELD,
        }
    }
    0
}

/// Takes all the event's steps for a hit that has passed its filter.
#[inline(always)]
pub fn take_steps(draft: Draft, event: u16, ts: u64, is_recorded: bool) {
    let start = if is_recorded { ts | START_IS_RECORDED } else { ts };
    for step in 0..setting!(aggregation.steps) {
        if take_step(draft.index, u32::from(event) * MAX_STEPS + step, start) == 0 {
            break;
        }
    }
}

/// `start` is what a span keeps as its time. Returns zero
/// if the event has no such step.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_step(draft: u32, index: u32, start: u64) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let is_due = match step.action {
        action::NONE => return 0,
        action::END => false,
        action::START => step.flags & step_flag::HELD == 0 && opens(step, draft.flags()),
        _ => draft.flags() & flag::DEFERRED == 0,
    };
    if !is_due || gather(draft.index, index) == 0 {
        return 1;
    }
    let value = get(word(draft, scratch::VALUE));
    match step.action {
        action::COUNT => count(draft, step),
        action::START => _ = open_span(draft.index, index, start),
        action::MEASURE_SIGNED => measure(draft, step, value, (value as i64).max(0) as u64),
        _ => measure(draft, step, value, value),
    }
    1
}
