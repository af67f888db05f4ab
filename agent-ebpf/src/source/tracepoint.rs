//! Any tracepoint, through its perf event.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use tripline_common::settings::{MAX_DYNAMIC_FIELDS, feature};
use tripline_common::shared::MAX_PIECE;

use super::raw_tracepoint::last_argument;
use super::{PREFIX, SHARE};
use crate::asm::{context_u32, context_u64, opaque};
use crate::cpu::{counters, this_cpu};
use crate::map_ptr::{MapLookup, MapPtr, atomic_add, get, member};
use crate::maps::CPUS;
use crate::memory::peek;
use crate::record::draft::Draft;
use crate::scope::Hit;
use crate::settings::has;
use crate::writer::HitSource;
use crate::{BpfContext, scope, writer};

/// Entries up to this long are copied by direct loads, which saves 27 ns over the helper.
const DIRECT_END: usize = 104;

#[unsafe(no_mangle)]
#[unsafe(link_section = "tracepoint")]
extern "C" fn tl_tracepoint(context: BpfContext) -> u32 {
    note_run();
    let hit = match setting!(tracepoint.subject) {
        0 => Hit::of_current_task(),
        offset => Hit::about(subject(context, offset)),
    };
    if let Some(hit) = hit {
        writer::write(
            context,
            hit,
            setting!(event.number),
            setting!(event.filter),
            &PerfTracepointHit(context),
        );
    }
    SHARE
}

#[inline(always)]
fn note_run() {
    if has(feature::COUNTS_MISSES)
        && let Some(counters) = counters(this_cpu(), setting!(event.number))
        && gate_is_open()
    {
        atomic_add(member!(counters, unmatched_runs), 1);
    }
}

/// Kernels before 6.7 do not count the runs that they skip, and later ones count every task's.
/// This miss counter runs after [`tl_tracepoint`] on each hit, whether or not that was skipped.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_count_misses(context: BpfContext) -> u32 {
    if let Some(counters) = counters(this_cpu(), setting!(event.number)) {
        if get(member!(counters, unmatched_runs)) != 0 {
            atomic_add(member!(counters, unmatched_runs), -1);
        } else if gate_is_open() {
            match may_be_wanted(context) {
                true => atomic_add(member!(counters, skipped), 1),
                false => atomic_add(member!(counters, skipped_outside), 1),
            }
        }
    }
    0
}

/// Whether [`tl_tracepoint`] might have recorded the hit whose raw arguments these are.
#[inline(always)]
fn may_be_wanted(context: BpfContext) -> bool {
    Hit::of_current_task().is_some()
        || setting!(tracepoint.subject) != 0
            && (!has(feature::SUBJECT_ARGUMENT) || scope::covers(last_argument(context)))
}

#[inline(always)]
fn gate_is_open() -> bool {
    CPUS.at(this_cpu()).is_some_and(|cpu| get(member!(cpu, open)) != 0)
}

/// A direct load needs an offset that is known when the program is compiled.
#[inline(always)]
fn subject(context: BpfContext, offset: u32) -> u32 {
    macro_rules! at_one_of {
        ($($offset:literal)+) => {
            match offset {
                $($offset => context_u32::<$offset>(context),)+
                _ => peek(context as u64, offset),
            }
        };
    }
    at_one_of!(8 12 16 20 24 28 32 36 40 44 48 52 56 60 64)
}

struct PerfTracepointHit(BpfContext);

impl PerfTracepointHit {
    /// A load past the entry's end would fail the attach. The verifier prunes those, since `end`
    /// is a constant to it.
    #[inline(always)]
    fn copy_directly(&self, payload: MapPtr<u8>, end: usize) {
        macro_rules! copy_words {
            ($($offset:literal)+) => {$(
                let to = payload.offset($offset - PREFIX);
                if end < $offset + 8 {
                    if end > $offset {
                        to.cast::<u32>().write(context_u32::<$offset>(self.0));
                    }
                    return;
                }
                to.cast::<u64>().write(context_u64::<$offset>(self.0));
            )+};
        }
        copy_words!(8 16 24 32 40 48 56 64 72 80 88 96);
    }

    #[inline(always)]
    fn copy(&self, payload: MapPtr<u8>, end: usize) -> usize {
        let len = opaque(end - PREFIX).min(MAX_PIECE);
        // SAFETY: the payload has room for `len` bytes.
        unsafe {
            bpf_probe_read_kernel(payload.raw(), len as u32, self.0.wrapping_byte_add(PREFIX))
        };
        len
    }
}

impl HitSource for PerfTracepointHit {
    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        crate::lookup::uring::add(draft);
    }

    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let (payload, fixed_end) = (draft.payload(), setting!(tracepoint.fixed_end) as usize);
        if fixed_end <= DIRECT_END && fixed_end.is_multiple_of(4) {
            self.copy_directly(payload, fixed_end);
        } else {
            self.copy(payload, fixed_end);
        }
        // The kernel does not give the entry's length: it ends where its last dynamic field does.
        let mut end = fixed_end;
        for field in 0..MAX_DYNAMIC_FIELDS {
            let offset = usize::from(setting!(tracepoint.dynamic[field].offset));
            if offset == 0 {
                break;
            }
            // A `__data_loc` word has a length in its upper half, and a position in its lower.
            let location = payload.offset((offset - PREFIX) % MAX_PIECE).cast::<u32>().read();
            let base = usize::from(setting!(tracepoint.dynamic[field].base));
            end = end.max(base + (location & 0xffff) as usize + (location >> 16) as usize);
        }
        draft.set_payload_len(if end > fixed_end { self.copy(payload, end) } else { end - PREFIX });
    }
}
