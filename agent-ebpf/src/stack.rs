//! A hit's kernel and user stacks.

use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated::{
    bpf_get_stack, bpf_probe_read_kernel, bpf_probe_read_user, bpf_task_pt_regs,
};
use tripline_common::record::{MAX_FRAMES, section, state};
use tripline_common::settings::feature;

use crate::Context;
use crate::asm::opaque;
use crate::draft::Draft;
use crate::memory::peek;
use crate::settings::has;
use crate::task::Current;

const STACK_LEN: usize = MAX_FRAMES * size_of::<u64>();
/// No page is smaller.
const PAGE_LEN: usize = 4096;
const COPY_LEN: usize = 4 * PAGE_LEN;
/// Frame pointers skip the caller of a function that keeps none, such as most in a C library.
/// This much of the stack is usually enough to find it.
const TOP_LEN: usize = 128;
/// The registers that unwinding needs end within this many bytes of the program counter's start.
const REGISTERS_REACH: u32 = 40;

#[inline(always)]
pub fn add(context: Context, draft: Draft) {
    if !has(feature::STACK) {
        return;
    }
    add_addresses(context, draft, section::KERNEL_STACK, 0);
    if !has(feature::STACK_COPY) {
        add_addresses(context, draft, section::USER_STACK, BPF_F_USER_STACK.into());
    }
    add_user_state(draft.index);
}

#[inline(always)]
fn add_addresses(context: Context, draft: Draft, kind: u16, flags: u64) {
    let Some(room) = draft.begin_section(kind, 0) else { return };
    // SAFETY: the section has that room.
    let len = unsafe { bpf_get_stack(context, room.cast(), STACK_LEN as u32, flags) };
    draft.advance(len.max(0) as usize);
    draft.finish_section(state::WHOLE);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_user_state(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft).filter(|_| has(feature::STACK)) else { return 0 };
    let task = Current::get().0;
    if peek::<u64>(task, setting!(kernel.task_mm)) == 0 {
        return 0;
    }
    let registers = match setting!(kernel.regs_in_stack) {
        // SAFETY: on a kernel that has this helper, the task is a typed pointer.
        0 => unsafe { bpf_task_pt_regs(task as _) as u64 },
        offset => peek::<u64>(task, setting!(kernel.task_stack)) + u64::from(offset),
    };
    let Some(room) = draft.begin_section(section::USER_REGS, 0) else { return 0 };
    let len = setting!(kernel.regs_ip) + REGISTERS_REACH;
    // SAFETY: the section has that room, and the helper zeroes it if it fails.
    let sp = unsafe {
        bpf_probe_read_kernel(room.cast(), len, registers as _);
        room.add(setting!(kernel.regs_sp) as usize).cast::<u64>().read()
    };
    draft.advance(len as usize);
    draft.finish_section(state::WHOLE);
    if draft.begin_section(section::STACK_COPY, 0).is_some() {
        copy_stack(draft, sp, if has(feature::STACK_COPY) { COPY_LEN } else { TOP_LEN });
        draft.finish_section(state::WHOLE);
    }
    0
}

/// Page by page, since a read that reaches past the stack's end gives nothing.
#[inline(always)]
fn copy_stack(draft: Draft, sp: u64, len: usize) {
    let (mut address, end) = (sp as usize, (sp as usize).wrapping_add(len));
    for _ in 0..=len.div_ceil(PAGE_LEN) {
        let piece = (PAGE_LEN - address % PAGE_LEN).min(end.wrapping_sub(address));
        let piece = opaque(piece).min(PAGE_LEN);
        let Some(room) = draft.room().filter(|_| piece > 0) else { return };
        // SAFETY: there is room for a page.
        if unsafe { bpf_probe_read_user(room.cast(), piece as u32, address as _) } != 0 {
            return;
        }
        draft.advance(piece);
        address = address.wrapping_add(piece);
    }
}
