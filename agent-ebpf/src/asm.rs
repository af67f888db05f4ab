//! Instructions that the compiler must emit exactly.

use core::arch::asm;

use crate::BpfContext;

/// The value, with all that the compiler knew about it forgotten. A bound checked after this
/// stays in the program, where the verifier can see it.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: it does nothing.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nomem, nostack)) };
    value
}

/// A word of the context. The verifier wants its offset in the instruction itself.
#[inline(always)]
pub fn context_u64<const OFFSET: usize>(context: BpfContext) -> u64 {
    let word;
    // SAFETY: the verifier checks the offset.
    unsafe {
        asm!("{0} = *(u64 *)({1} + {2})", lateout(reg) word, in(reg) context, const OFFSET, options(nostack, readonly));
    }
    word
}

#[inline(always)]
pub fn context_u32<const OFFSET: usize>(context: BpfContext) -> u32 {
    let word: u64;
    // SAFETY: the verifier checks the offset.
    unsafe {
        asm!("{0} = *(u32 *)({1} + {2})", lateout(reg) word, in(reg) context, const OFFSET, options(nostack, readonly));
    }
    word as u32
}
