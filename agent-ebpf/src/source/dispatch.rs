//! Runs several captures' programs from one of a tracepoint's slots.

use aya_ebpf::helpers::generated::bpf_tail_call;
use aya_ebpf::macros::map;
use aya_ebpf::maps::ProgramArray;

use super::SHARE;
use crate::BpfContext;
use crate::asm::opaque;
use crate::maps::raw;

/// Within the kernel's `MAX_TAIL_CALL_CNT`. The agent has a bit of a `u32` for each.
const CALLEES_LEN: u32 = u32::BITS;

/// Each dispatcher has its own.
#[map]
static CALLEES: ProgramArray = ProgramArray::with_max_entries(CALLEES_LEN, 0);

#[unsafe(no_mangle)]
#[unsafe(link_section = "tracepoint")]
extern "C" fn tl_dispatch(context: BpfContext) -> u32 {
    for index in 0..CALLEES_LEN {
        call(context, index);
    }
    SHARE
}

/// A tail call replaces only this function's frame, so the callee returns to the loop.
#[inline(never)]
extern "C" fn call(context: BpfContext, index: u32) -> u32 {
    // SAFETY: the map is an array of programs of this type. An empty entry does nothing.
    unsafe { bpf_tail_call(context, raw(&CALLEES), index) };
    // The verifier wants a return value, which LLVM would drop if it knew it.
    opaque(0) as u32
}
