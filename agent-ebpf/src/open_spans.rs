//! The table of open spans: each one's time, its labels, and its record while `--min` holds it back.

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::helpers::generated::{bpf_map_delete_elem, bpf_probe_read_kernel};
use tripline_common::budget::{MAX_HELD_LEN, START_IS_RECORDED, Step, action, scratch, step_flag};
use tripline_common::record::{Header, flag, meta, section, state};
use tripline_common::shared::Counters;

use crate::aggregate::{find, gather, insert, lookup, measure, word};
use crate::asm::{atomic_add, opaque};
use crate::draft::Draft;
use crate::maps::{OVERFLOWED, STARTS, raw};
use crate::memory::{get, member, set};
use crate::writer::{counters, this_cpu};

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
pub fn opens(step: &Step, flags: u16) -> bool {
    let is_of_subject = step.flags & step_flag::OF_SUBJECT != 0;
    let outside = if is_of_subject { flag::SUBJECT_OUTSIDE } else { flag::TASK_OUTSIDE };
    flags & (flag::REJECTED | outside) == 0 && step.flags & step_flag::UNKEYED == 0
}

#[inline(always)]
fn count(index: u32, which: impl Fn(*mut Counters) -> *mut u64) {
    if let Some(counters) = counters(this_cpu(), Step::event_at(index)) {
        atomic_add(which(counters), 1);
    }
}

#[inline(always)]
fn span_key(draft: Draft, step: &Step) -> *mut u64 {
    let key = word(draft, scratch::SPAN);
    set(key, step.series.into());
    key
}

/// Where a start's record is in its value.
#[inline(always)]
fn held_record(value: *mut u64) -> *mut Header {
    value.wrapping_add(1 + setting!(budget.label_words) as usize).cast()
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
    let (starts, key) = (raw(&STARTS), span_key(draft, step));
    let Some(kept) = lookup(starts, key) else {
        // The stream may have a start that found no room here.
        let has_overflowed = OVERFLOWED.get_ptr(0).is_some_and(|word| get(word) != 0);
        return found | if has_overflowed { closed::RECORDED } else { 0 };
    };
    let started = get(kept);
    let (since, is_recorded) = (started & !START_IS_RECORDED, started & START_IS_RECORDED != 0);
    let (duration, is_wanted) =
        (ts.saturating_sub(since), !is_rejected || has(step_flag::UNFILTERED_END));
    if setting!(budget.defers) != 0 && is_end && started == START_IS_RECORDED {
        draft.header().flags |= flag::ENDS_DEFERRED;
    }
    for position in 1..=setting!(budget.label_words) as usize {
        let label = word(draft, scratch::SERIES).wrapping_add(position);
        set(label, get(label) | get(kept.wrapping_add(position)));
    }
    let outcome = match (is_recorded, has(step_flag::HELD)) {
        (true, true) => closed::RECORDED | closed::UNLIMITED,
        (true, false) => closed::RECORDED,
        _ if !is_end => {
            count(index, |it| member!(it, spans_replaced));
            0
        }
        (false, true) if is_wanted && duration >= setting!(budget.min_duration) => {
            attach(draft, held_record(kept));
            0
        }
        (false, true) => {
            count(index, |it| member!(it, spans_filtered));
            closed::SHORT
        }
        (false, false) => 0,
    };
    // SAFETY: the verifier checks the key's room.
    unsafe { bpf_map_delete_elem(starts, key.cast()) };
    if is_end && is_wanted && has(step_flag::MEASURED) && since != 0 {
        measure(draft, step, duration, duration);
    }
    found | outcome | if is_end { closed::END } else { 0 }
}

/// Adds a start's record to that of its end.
#[inline(always)]
fn attach(draft: Draft, start: *mut Header) {
    if setting!(budget.held_len) != 0
        && let Some(room) = draft.begin_section(section::HELD_START, 0)
    {
        // SAFETY: the value has a header there, and the section has room for `len` bytes.
        let len = unsafe {
            let len = opaque((*start).size.into()).min(MAX_HELD_LEN);
            bpf_probe_read_kernel(room.cast(), len as u32, start.cast());
            len
        };
        draft.advance(len);
        draft.finish_section(state::WHOLE);
    }
}

/// Enters the span that has been gathered, with this time. Says whether the table alone has its start.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn open_span(draft: u32, index: u32, mut start: u64) -> u32 {
    let Some((draft, step)) = find(draft, index) else { return 0 };
    let (starts, key, value) = (raw(&STARTS), span_key(draft, step), word(draft, scratch::SERIES));
    if draft.header().flags & flag::DEFERRED != 0 {
        // Without its time, the span is not measured here.
        start = START_IS_RECORDED;
    }
    set(value, start);
    let mut result = insert(starts, key, value, BPF_NOEXIST);
    if result == -EEXIST {
        match lookup(starts, key).map_or(0, |kept| get(kept)) & START_IS_RECORDED {
            0 => count(index, |it| member!(it, spans_replaced)),
            // The stream must see its start replaced.
            _ if step.flags & step_flag::HELD != 0 => start |= START_IS_RECORDED,
            _ => {}
        }
        set(value, start);
        result = insert(starts, key, value, BPF_ANY);
    }
    if result != 0 {
        OVERFLOWED.get_ptr_mut(0).inspect(|&word| set(word, 1));
        if step.flags & step_flag::MEASURED != 0 {
            count(index, |it| member!(it, spans_evicted));
        }
    }
    (result == 0 && start & START_IS_RECORDED == 0).into()
}

/// Bits of what [`hold_start`] returns.
pub mod held {
    pub const STEP: u32 = 1;
    pub const KEPT: u32 = 1 << 1;
}

/// Keeps a finished record in the table, unless it is too large or awaits a string.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn hold_start(draft: u32, index: u32) -> u32 {
    let found = find(draft, index).filter(|_| setting!(budget.held_len) != 0);
    let Some((draft, step)) = found.filter(|(_, step)| step.action != action::NONE) else {
        return 0;
    };
    let header = draft.header();
    let is_held = step.action == action::START && step.flags & step_flag::HELD != 0;
    if !is_held || !opens(step, header.flags) || gather(draft.index, index) == 0 {
        return held::STEP;
    }
    let (len, copy) = (opaque(header.size.into()), held_record(word(draft, scratch::SERIES)));
    let fits = len <= setting!(budget.held_len) as usize && header.flags & flag::REREAD_DUE == 0;
    if fits {
        // SAFETY: the scratch area has room for the longest record that is held.
        unsafe {
            let len = opaque(len).min(MAX_HELD_LEN) as u32;
            bpf_probe_read_kernel(copy.cast(), len, core::ptr::from_ref(header).cast());
            (*copy).event += meta::SPAN_ONLY;
            (*copy).flags |= flag::HELD;
        }
    }
    let start = if fits { header.ts } else { header.ts | START_IS_RECORDED };
    held::STEP + open_span(draft.index, index, start) * held::KEPT
}
