//! Gives a call's entry and its return the id by which both pairers match them.
//!
//! The id is the call's frame, so a new call replaces one that an exception abandoned. But fibers
//! that copy their stacks have several open calls in one frame, and look the same until a replaced
//! call returns. That return is marked [`flag::UNPAIRED`], and from then on the frame's ids include
//! the callee-saved registers. Calls that agree in those too are told apart by their callers'
//! stacks, or else are marked likewise.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use tripline_common::probe::{CallFrame, CallKey, OpenCalls, STACK_WINDOWS, Tracking};
use tripline_common::record::flag;

use super::frame::{self, call_frame, mix, return_address, saved_registers};
use super::tail_call::continues_call;
use crate::map_ptr::{MapLookup, MapPtr, get, member, set};
use crate::maps::{FRAMES, OPEN_CALLS};
use crate::record::draft::Draft;

/// A callee may write to its callers' frames, so those are compared in windows of this many bytes.
const WINDOW_LEN: usize = 256;
const NO_CALLS: OpenCalls =
    OpenCalls { count: 0, latest_id: 0, has_twin: 0, stack: [0; STACK_WINDOWS] };

/// Writes the id at the start of the payload. It overwrites the buffer's excerpt.
#[inline(always)]
pub fn write(draft: Draft, registers: u64) {
    match setting!(probe.tracking) {
        Tracking::Off => set(draft.payload().cast(), call_frame(registers)),
        _ => _ = identify_call(draft.index, registers),
    }
}

#[inline(always)]
fn key(frame: u64) -> CallKey {
    frame::key(frame, setting!(probe.return_event))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn identify_call(draft: u32, registers: u64) -> u32 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let (frame, tracking) = (call_frame(registers), setting!(probe.tracking));
    set(draft.payload().cast(), frame);
    if tracking == Tracking::Entry && FRAMES.at(&key(frame)).is_none() {
        let state =
            CallFrame { open: 0, is_shared: 0, has_matched: 0, last_id: 0, last_is_unpaired: 0 };
        let _ = FRAMES.insert(key(frame), &state, 0);
    }
    let Some(state) = FRAMES.at(&key(frame)) else { return 0 };
    if tracking != Tracking::Repeat {
        // The top bit keeps it apart from every frame.
        let caller = mix(saved_registers(registers), return_address(registers));
        let own_id = (frame ^ caller) | 1 << 63;
        // An id of zero pairs with nothing.
        set(member!(state, last_id), 0);
        let is_paired = match tracking {
            Tracking::Entry => {
                continues_call(registers) == 0
                    && enter_call(draft.index, registers, frame, own_id) != 0
            }
            _ => leave_call(draft.index, registers, frame, own_id) != 0,
        };
        set(member!(state, last_is_unpaired), (!is_paired).into());
    }
    set(draft.payload().cast(), get(member!(state, last_id)));
    if get(member!(state, last_is_unpaired)) != 0 {
        draft.add_flags(flag::UNPAIRED);
    }
    0
}

/// A digest of one window of the stack above the return address.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn stack_digest(draft: u32, registers: u64, window: u64) -> u64 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let excerpt = member!(draft.buffer, excerpt).cast::<u64>();
    let from = frame::stack_pointer(registers) + 8 + window * WINDOW_LEN as u64;
    // SAFETY: the excerpt has the room.
    unsafe { bpf_probe_read_user(excerpt.raw(), WINDOW_LEN as u32, from as _) };
    (0..WINDOW_LEN / 8).fold(window + 1, |digest, at| mix(digest, get(excerpt.offset(at))))
}

#[inline(always)]
fn stack_at_entry(calls: MapPtr<OpenCalls>, window: usize) -> MapPtr<u64> {
    member!(calls, stack).cast::<u64>().offset(window)
}

/// Adds an empty entry under this key, unless there is one.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_open_calls(id: u64) -> u32 {
    let empty = NO_CALLS;
    OPEN_CALLS.insert(key(id), &empty, BPF_NOEXIST.into()).is_ok().into()
}

/// Remembers the latest call's stack as that of a call that may return out of turn.
#[inline(always)]
fn mark_displaced(calls: MapPtr<OpenCalls>, own_id: u64) {
    for window in 0..STACK_WINDOWS {
        add_open_calls(own_id ^ get(stack_at_entry(calls, window)));
    }
}

/// `own_id` is made of the frame, the callee-saved registers and the return address.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn enter_call(draft: u32, registers: u64, frame: u64, own_id: u64) -> u32 {
    add_open_calls(own_id);
    let Some(state) = FRAMES.at(&key(frame)) else { return 0 };
    let is_shared = get(member!(state, is_shared)) != 0;
    let id = if is_shared { own_id } else { frame };
    set(member!(state, last_id), id);
    if !is_shared {
        set(member!(state, open), own_id);
    }
    let Some(calls) = OPEN_CALLS.at(&key(own_id)) else { return 1 };
    let (count, displaces) = (get(member!(calls, count)), get(member!(calls, latest_id)) != 0);
    set(member!(calls, has_twin), (displaces || is_shared && count > 0).into());
    set(member!(calls, count), count + 1);
    set(member!(calls, latest_id), id);
    if displaces {
        mark_displaced(calls, own_id);
    }
    for window in 0..STACK_WINDOWS {
        set(stack_at_entry(calls, window), stack_digest(draft, registers, window as u64));
    }
    1
}

/// Bits that say whose return a window of the stack shows this to be.
const OF_LATEST: u32 = 1;
const OF_DISPLACED: u32 = 2;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn stack_evidence(own_id: u64, at_entry: u64, now: u64) -> u32 {
    match (at_entry == now, OPEN_CALLS.at(&key(own_id ^ now)).is_some()) {
        (true, false) => OF_LATEST,
        (false, true) => OF_DISPLACED,
        _ => 0,
    }
}

/// Returns whether the start that has its id is certain to be its own.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn leave_call(draft: u32, registers: u64, frame: u64, own_id: u64) -> u32 {
    let Some(state) = FRAMES.at(&key(frame)) else { return 0 };
    let Some(calls) = OPEN_CALLS.at(&key(own_id)) else {
        return leave_unknown(state, frame, stack_digest(draft, registers, 0));
    };
    set(member!(state, has_matched), 1);
    let (count, has_twin) = (get(member!(calls, count)), get(member!(calls, has_twin)) != 0);
    // This says whether the pairers still hold the start of the latest of these calls.
    let mut is_certain = get(member!(calls, latest_id)) == own_id;
    if get(member!(state, open)) == own_id {
        set(member!(state, open), 0);
        is_certain = true;
    }
    if is_certain {
        set(member!(state, last_id), get(member!(calls, latest_id)));
    } else {
        // Only a fiber can return from a call that another has replaced.
        set(member!(state, is_shared), 1);
    }
    if is_certain && count > 1 {
        let evidence = (0..STACK_WINDOWS).fold(0, |evidence, window| {
            let now = stack_digest(draft, registers, window as u64);
            evidence | stack_evidence(own_id, get(stack_at_entry(calls, window)), now)
        });
        is_certain = evidence == OF_LATEST || evidence == 0 && !has_twin;
        if !is_certain {
            mark_displaced(calls, own_id);
        }
    }
    set(member!(calls, latest_id), 0);
    set(member!(calls, count), count.wrapping_sub(1));
    if count == 1 {
        let _ = OPEN_CALLS.remove(key(own_id));
    }
    is_certain.into()
}

/// No open call had these registers: it began before the capture, or the function clobbers them.
#[inline(always)]
fn leave_unknown(state: MapPtr<CallFrame>, frame: u64, stack: u64) -> u32 {
    let open = get(member!(state, open));
    if get(member!(state, is_shared)) != 0 {
        return 0;
    }
    set(member!(state, last_id), frame);
    set(member!(state, open), 0);
    let Some(calls) = OPEN_CALLS.at(&key(open)) else { return 1 };
    let is_certain =
        get(member!(state, has_matched)) == 0 && get(stack_at_entry(calls, 0)) == stack;
    let _ = OPEN_CALLS.remove(key(open));
    is_certain.into()
}
