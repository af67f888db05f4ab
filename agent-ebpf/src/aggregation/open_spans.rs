//! The table of open spans: each one's time, its labels, and its record while `--min` holds it
//! back.

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::helpers::generated::{bpf_map_delete_elem, bpf_probe_read_kernel};
use tripline_common::aggregation::{
    AggregationStep, MAX_HELD_LEN, START_IS_RECORDED, action, scratch, step_flag,
};
use tripline_common::record::{Header, flag, meta, section, state};
use tripline_common::shared::EventCounters;

use super::gather::{find, gather, word};
use super::series::{insert, lookup, measure};
use crate::asm::opaque;
use crate::cpu::{counters, this_cpu};
use crate::map_ptr::{MapLookup, MapPtr, atomic_add, get, member, set};
use crate::maps::{OVERFLOWED, STARTS, raw};
use crate::record::draft::Draft;

const EEXIST: i64 = 17;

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
    /// It ended a span under `--min`, of which the stream knows nothing.
    pub const SHORT: u32 = 1 << 4;
    /// Whether its span is wanted is not known yet, so the rate limit must spare it.
    pub const UNLIMITED: u32 = 1 << 5;
}

/// Whether a hit with these flags opens the span that a step starts.
#[inline(always)]
pub fn opens(step: &AggregationStep, flags: u16) -> bool {
    let is_of_subject = step.flags & step_flag::OF_SUBJECT != 0;
    let outside = if is_of_subject { flag::SUBJECT_OUTSIDE } else { flag::TASK_OUTSIDE };
    flags & (flag::REJECTED | outside) == 0
        && step.flags & step_flag::UNKEYED == 0
        && !is_unpaired(step, flags)
}

#[inline(always)]
fn is_unpaired(step: &AggregationStep, flags: u16) -> bool {
    step.flags & step_flag::OF_CALL != 0 && flags & flag::UNPAIRED != 0
}

#[inline(always)]
fn count(index: u32, which: impl Fn(MapPtr<EventCounters>) -> MapPtr<u64>) {
    if let Some(counters) = counters(this_cpu(), AggregationStep::event_at(index)) {
        atomic_add(which(counters), 1);
    }
}

#[inline(always)]
fn span_key(draft: Draft, step: &AggregationStep) -> MapPtr<u64> {
    let key = word(draft, scratch::SPAN);
    set(key, step.series.into());
    key
}

/// Where a start's record is in its value.
#[inline(always)]
fn held_record(value: MapPtr<u64>) -> MapPtr<Header> {
    value.offset(1 + setting!(aggregation.label_words) as usize).cast()
}

/// Runs for every hit, whatever its filter and the scope say, since an end that is passed over
/// would leave its start to pair with another. A start that opens nothing closes its key too.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn close_span(draft: u32, index: u32, ts: u64) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let (flags, has) = (draft.flags(), |bit: u16| step.flags & bit != 0);
    let is_rejected = flags & flag::REJECTED != 0;
    let is_end = match step.action {
        action::NONE => return 0,
        action::END => true,
        action::START if !opens(step, flags) => false,
        action::START if has(step_flag::HELD) => return closed::STEP | closed::UNLIMITED,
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
    let (starts, key) = (&STARTS, span_key(draft, step));
    if is_end && is_unpaired(step, flags) {
        // The stream counts the discarded span, and takes it off those that were replaced.
        if setting!(aggregation.unrecorded) != 0 {
            count(index, |it| member!(it, spans_discarded));
        } else if lookup(starts, key).is_some_and(|open| get(open) & START_IS_RECORDED == 0) {
            count(index, |it| member!(it, spans_replaced));
        }
        // SAFETY: the verifier checks the key's room.
        unsafe { bpf_map_delete_elem(raw(starts), key.raw()) };
        return found | closed::END | closed::RECORDED | closed::UNLIMITED;
    }
    let Some(open) = lookup(starts, key) else {
        // The stream may have a start that found no room here.
        let has_overflowed = OVERFLOWED.at(0).is_some_and(|word| get(word) != 0);
        return found | if has_overflowed { closed::RECORDED } else { 0 };
    };
    let started = get(open);
    let (since, is_recorded) = (started & !START_IS_RECORDED, started & START_IS_RECORDED != 0);
    let (duration, is_wanted) =
        (ts.saturating_sub(since), !is_rejected || has(step_flag::UNFILTERED_END));
    if setting!(aggregation.defers) != 0 && is_end && started == START_IS_RECORDED {
        draft.add_flags(flag::ENDS_DEFERRED);
    }
    for position in 1..=setting!(aggregation.label_words) as usize {
        let label = word(draft, scratch::SERIES).offset(position);
        set(label, get(label) | get(open.offset(position)));
    }
    let outcome = match (is_recorded, has(step_flag::HELD)) {
        (true, true) => closed::RECORDED | closed::UNLIMITED,
        (true, false) => closed::RECORDED,
        _ if !is_end => {
            count(index, |counters| member!(counters, spans_replaced));
            0
        }
        (false, true) if is_wanted && duration >= setting!(aggregation.min_duration) => {
            attach(draft, held_record(open));
            0
        }
        (false, true) => {
            count(index, |counters| member!(counters, spans_filtered));
            closed::SHORT
        }
        (false, false) => 0,
    };
    // SAFETY: the verifier checks the key's room.
    unsafe { bpf_map_delete_elem(raw(starts), key.raw()) };
    if is_end && is_wanted && has(step_flag::MEASURED) && since != 0 {
        measure(draft, step, duration, duration);
    }
    found | outcome | if is_end { closed::END } else { 0 }
}

/// Adds a start's record to that of its end.
#[inline(always)]
fn attach(draft: Draft, start: MapPtr<Header>) {
    if setting!(aggregation.held_len) != 0
        && let Some(room) = draft.begin_section(section::HELD_START, 0)
    {
        let len = opaque(member!(start, size).read().into()).min(MAX_HELD_LEN);
        // SAFETY: the section has room for `len` bytes.
        unsafe { bpf_probe_read_kernel(room.raw(), len as u32, start.raw()) };
        draft.advance(len);
        draft.finish_section(state::WHOLE);
    }
}

/// Enters the span that has been gathered, with this time. Says whether the table alone has its
/// start.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn open_span(draft: u32, index: u32, mut start: u64) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let (starts, key, value) = (&STARTS, span_key(draft, step), word(draft, scratch::SERIES));
    if draft.flags() & flag::DEFERRED != 0 {
        // Without its time, the span is not measured here.
        start = START_IS_RECORDED;
    }
    set(value, start);
    let mut result = insert(starts, key, value.as_ptr(), BPF_NOEXIST);
    if result == -EEXIST {
        match lookup(starts, key).map_or(0, get) & START_IS_RECORDED {
            0 => count(index, |counters| member!(counters, spans_replaced)),
            // The stream must see its start replaced.
            _ if step.flags & step_flag::HELD != 0 => start |= START_IS_RECORDED,
            _ => {}
        }
        set(value, start);
        result = insert(starts, key, value.as_ptr(), BPF_ANY);
    }
    if result != 0 {
        OVERFLOWED.at(0).inspect(|&word| set(word, 1));
        if step.flags & step_flag::MEASURED != 0 {
            count(index, |counters| member!(counters, spans_evicted));
        }
    }
    (result == 0 && start & START_IS_RECORDED == 0).into()
}

/// Bits of what [`hold_start`] returns.
pub mod held {
    pub const STEP: u32 = 1;
    pub const HELD: u32 = 1 << 1;
}

/// Keeps a finished record in the table, unless it is too large or awaits a string.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn hold_start(draft: u32, index: u32) -> u32 {
    let found = find(draft, index).filter(|_| setting!(aggregation.held_len) != 0);
    let Some((draft, step)) = found.filter(|(_, step)| step.action != action::NONE) else {
        return 0;
    };
    let header = draft.header();
    let is_held = step.action == action::START && step.flags & step_flag::HELD != 0;
    if !is_held || !opens(step, member!(header, flags).read()) || gather(draft.index, index) == 0 {
        return held::STEP;
    }
    let (len, copy) =
        (opaque(member!(header, size).read().into()), held_record(word(draft, scratch::SERIES)));
    let fits = len <= setting!(aggregation.held_len) as usize
        && member!(header, flags).read() & flag::REREAD_DUE == 0;
    if fits {
        let len = opaque(len).min(MAX_HELD_LEN) as u32;
        // SAFETY: the scratch area has room for the longest record that is held.
        unsafe { bpf_probe_read_kernel(copy.raw(), len, header.raw()) };
        let (event, flags) = (member!(copy, event), member!(copy, flags));
        event.write(event.read() + meta::SPAN_ONLY);
        flags.write(flags.read() | flag::HELD);
    }
    let start = member!(header, ts).read() | if fits { 0 } else { START_IS_RECORDED };
    held::STEP + open_span(draft.index, index, start) * held::HELD
}
