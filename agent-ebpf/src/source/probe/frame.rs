//! What a call's entry, tail calls and return have in common, read from the probed code's `pt_regs`.

use aya_ebpf::helpers::generated::{bpf_get_current_pid_tgid, bpf_probe_read_user};
use tripline_common::probe::CallKey;

use crate::BpfContext;
use crate::memory::peek;
use crate::settings::is_x86;

/// Where a goroutine has the upper end of its stack.
const STACK_TOP: u64 = 8;
/// An odd number, whose multiples spread nearby values far apart.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// The address of a probe's context, as the scalar that a global function can take.
#[inline(always)]
pub fn registers_of(context: BpfContext) -> u64 {
    peek(&raw const context as u64, 0)
}

#[inline(always)]
pub fn mix(digest: u64, word: u64) -> u64 {
    (digest.rotate_left(29) ^ word).wrapping_mul(SPREAD)
}

/// The stack pointer at the call's entry. Go moves its stacks, but not its goroutines, so there
/// it is made of the goroutine and the depth.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn call_frame(registers: u64) -> u64 {
    let stack_pointer = stack_pointer(registers);
    let Some(position) = setting!(probe.goroutine).checked_sub(1) else { return stack_pointer };
    let goroutine: u64 = peek(registers, u32::from(position) * 8);
    let depth = user_bytes(goroutine.wrapping_add(STACK_TOP), 8).wrapping_sub(stack_pointer);
    goroutine.wrapping_mul(SPREAD).wrapping_add(depth)
}

/// A digest of the callee-saved registers. It tells apart most calls that have one frame, as those
/// of fibers that copy their stacks do.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn saved_registers(registers: u64) -> u64 {
    // In `pt_regs`, these are x86's r15 to r12, rbp and rbx, and arm64's x19 to x29.
    let (first, count) = if is_x86() { (0, 6) } else { (19, 11) };
    let count = if setting!(probe.preserves_registers) != 0 { count } else { 0 };
    (first..first + count)
        .fold(SPREAD, |digest, position| mix(digest, peek(registers, position * 8)))
}

/// x86's `ret` leaves the address on the stack, where the red zone keeps it from signal handlers.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn return_address(registers: u64) -> u64 {
    match is_x86() {
        true => user_bytes(stack_pointer(registers), 8),
        false => peek(registers, setting!(kernel.regs_unwinding[3])),
    }
}

/// The stack pointer as it was at the function's entry.
#[inline(always)]
pub fn stack_pointer(registers: u64) -> u64 {
    let now: u64 = peek(registers, setting!(kernel.regs_unwinding[1]));
    now.wrapping_add_signed(setting!(probe.to_entry).into())
}

/// The key of a frame in the running process, for the function with this return probe.
#[inline(always)]
pub fn key(frame: u64, event: u16) -> CallKey {
    // SAFETY: it has no preconditions.
    let pid = (unsafe { bpf_get_current_pid_tgid() } >> 32) as u32;
    CallKey { frame, pid, event: event.into() }
}

/// Reads up to a word of the program's memory. A fault gives zero.
#[inline(always)]
pub fn user_bytes(address: u64, len: u32) -> u64 {
    let mut word = 0u64;
    // SAFETY: the verifier checks that the word has the room.
    unsafe { bpf_probe_read_user((&raw mut word).cast(), len, address as _) };
    word
}
