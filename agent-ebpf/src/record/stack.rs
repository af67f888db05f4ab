//! A hit's kernel and user stacks.

use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated::{bpf_get_stack, bpf_probe_read_user};
use tripline_common::record::{MAX_FRAMES, flag, section, state};
use tripline_common::settings::feature;
use tripline_common::shared::CachedStack;

use super::draft::Draft;
use super::frame_pointers;
use crate::BpfContext;
use crate::asm::opaque;
use crate::map_ptr::{MapPtr, get, member, set};
use crate::memory::load;
use crate::settings::{has, is_x86};
use crate::task::{TaskPtr, UserRegisters};

const STACK_LEN: usize = MAX_FRAMES * size_of::<u64>();
/// The smallest size of a page on any architecture.
const PAGE_LEN: usize = 4096;
const COPY_LEN: usize = 4 * PAGE_LEN;
/// Frame pointers skip the caller of a function that keeps none, such as most in a C library.
/// This much of the stack is usually enough to find it.
const TOP_LEN: usize = 128;
/// x86's `__USER_CS`, in the word after the program counter.
const CODE_SEGMENT_64: u16 = 0x33;

/// The two places where the kernel's stack is the same at every hit.
#[derive(Clone, Copy)]
pub enum CacheableStack {
    SyscallEntry,
    SyscallExit,
}

#[inline(always)]
pub fn add(context: BpfContext, draft: Draft, cacheable_stack: Option<CacheableStack>) {
    if !has(feature::STACK) {
        return;
    }
    // An interrupt's own stack says what caused its hit, and the interrupted task's says nothing.
    let flags = draft.flags();
    let is_running = flags & flag::NOT_RUNNING == 0;
    if !is_running && flags & (flag::HARDIRQ | flag::SOFTIRQ) == 0 {
        return;
    }
    if let Some(room) = draft.begin_section(section::KERNEL_STACK, 0) {
        let known =
            cacheable_stack.map(|which| member!(draft.buffer, cached_stacks[which as usize]));
        draft.advance(
            known.map_or_else(
                || unwind(context, room, 0),
                |cached| copy_cached(cached, context, room),
            ),
        );
        draft.finish_section(state::WHOLE);
    }
    if is_running
        && add_user_state(draft.index) == 0
        && !has(feature::STACK_COPY)
        && let Some(room) = draft.begin_section(section::USER_STACK, 0)
    {
        draft.advance(unwind(context, room, BPF_F_USER_STACK.into()));
        draft.finish_section(state::WHOLE);
    }
}

/// Unwinding is most of a stack's cost, so this does it only the first time.
#[inline(always)]
fn copy_cached(known: MapPtr<CachedStack>, context: BpfContext, room: MapPtr<u8>) -> usize {
    let copy = |from: MapPtr<u64>, to: MapPtr<u64>| {
        (0..CachedStack::FRAMES).for_each(|at| set(to.offset(at), get(from.offset(at))));
    };
    let (addresses, len) = (member!(known, addresses).cast(), get(member!(known, len)) as usize);
    if len != 0 {
        copy(addresses, room.cast());
        return len;
    }
    let len = unwind(context, room, 0);
    if len <= CachedStack::FRAMES * size_of::<u64>() {
        copy(room.cast(), addresses);
        set(member!(known, len), len as u64);
    }
    len
}

/// Has the kernel put addresses in a section's room, and returns their length.
#[inline(always)]
fn unwind(context: BpfContext, room: MapPtr<u8>, flags: u64) -> usize {
    // SAFETY: a section has that room.
    unsafe { bpf_get_stack(context, room.raw(), STACK_LEN as u32, flags) }.max(0) as usize
}

/// Adds the registers and the top of the stack. Says whether it has added the addresses too.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_user_state(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft).filter(|_| has(feature::STACK)) else { return 0 };
    let task = TaskPtr::current().0;
    if load::<u64>(task, setting!(kernel.task_mm)) == 0 {
        return 0;
    }
    let saved = UserRegisters::of(task);
    let Some(room) = draft.begin_section(section::USER_REGS, 0) else { return 0 };
    let register = |at: usize| {
        let value = saved.get(setting!(kernel.regs_unwinding[at]));
        set(room.cast::<u64>().offset(at), value);
        value
    };
    let [ip, sp, fp, _] = [register(0), register(1), register(2), register(3)];
    draft.advance(size_of::<[u64; 4]>());
    draft.finish_section(state::WHOLE);
    if draft.begin_section(section::STACK_COPY, 0).is_some() {
        copy_stack(draft, sp, if has(feature::STACK_COPY) { COPY_LEN } else { TOP_LEN });
        draft.finish_section(state::WHOLE);
    }
    // Only the kernel knows signed pointers, 32-bit frames and the addresses that uprobes replace.
    let uprobes = setting!(kernel.task_utask);
    let is_plain = !has(feature::STACK_COPY)
        && is_x86()
        && saved.get::<u64>(setting!(kernel.regs_ip) + 8) as u16 == CODE_SEGMENT_64
        && (uprobes == 0 || load::<u64>(task, uprobes) == 0);
    if is_plain {
        frame_pointers::add(draft, ip, fp);
    }
    is_plain.into()
}

/// Copies the user's stack page by page, since a read that reaches past the stack's end gives
/// nothing.
#[inline(always)]
fn copy_stack(draft: Draft, sp: u64, len: usize) {
    let (mut address, end) = (sp as usize, (sp as usize).wrapping_add(len));
    for _ in 0..=len.div_ceil(PAGE_LEN) {
        let piece = (PAGE_LEN - address % PAGE_LEN).min(end.wrapping_sub(address));
        let piece = opaque(piece).min(PAGE_LEN);
        let Some(room) = draft.room().filter(|_| piece > 0) else { return };
        // SAFETY: there is room for a page.
        if unsafe { bpf_probe_read_user(room.raw(), piece as u32, address as _) } != 0 {
            return;
        }
        draft.advance(piece);
        address = address.wrapping_add(piece);
    }
}
