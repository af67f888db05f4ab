//! Probes on functions and USDT markers, in user space and in the kernel.

mod call_id;
mod frame;
mod tail_call;

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_tail_call};
use tripline_common::probe::{ARGUMENTS_OFFSET, MAX_ARGUMENTS};
use tripline_common::watchpoint::MAX_HEAP_WATCHPOINTS;

use super::watchpoint::heap;
use crate::asm::opaque;
use crate::cpu::now;
use crate::map_ptr::{MapPtr, member};
use crate::memory::copy_from;
use crate::record::draft::Draft;
use crate::record::strings;
use crate::record::strings::add_text;
use crate::scope::Hit;
use crate::settings::{SETTINGS, read};
use crate::writer::HitSource;
use crate::{BpfContext, writer};

/// The general registers end within this many bytes of the program counter's start.
const REGISTERS_REACH: u32 = 32;

/// From Linux 6.13, `bpf_enable_priv_stack` gives a program of this type one stack for each CPU. But
/// a uprobe's program can be preempted, and the next task to run it there then overwrites its
/// pointers, which crashes the kernel. `check_max_stack_depth` leaves a program on its task's stack
/// if it has a tail call, even one that never runs.
#[inline(always)]
fn stay_on_task_stack(context: BpfContext) {
    if setting!(session.possible_cpus) == 0 {
        // SAFETY: the verifier knows the setting, and removes this call.
        unsafe { bpf_tail_call(context, core::ptr::null_mut(), 0) };
    }
}

/// The context is the probed code's `pt_regs`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
extern "C" fn tl_probe(context: BpfContext) -> u32 {
    stay_on_task_stack(context);
    if let Some(hit) = Hit::of_current_task()
        && tail_call::is_reported(context)
    {
        writer::write(
            context,
            hit,
            setting!(event.number),
            setting!(event.filter),
            &ProbeHit(context),
        );
    }
    0
}

struct ProbeHit(BpfContext);

#[inline(always)]
fn argument(draft: Draft, position: usize) -> MapPtr<u64> {
    draft.payload().offset(ARGUMENTS_OFFSET).cast::<u64>().offset(opaque(position) % 16)
}

/// Takes registers from the buffer's excerpt. Returns whether the operand could be read.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_operand(draft: u32, position: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let operand = &SETTINGS.probe.operands[opaque(position as usize).min(MAX_ARGUMENTS - 1)];
    let register = |number: &'static u8| match read(number) {
        0 => 0,
        number => draft.excerpt_word(usize::from(number - 1) * 8),
    };
    let index = register(&operand.index).wrapping_mul(read(&operand.scale).into());
    let mut value =
        register(&operand.base).wrapping_add(index).wrapping_add_signed(read(&operand.constant));
    let size = opaque(read(&operand.size).into()).clamp(1, 8) as u32;
    // SAFETY: the size is at most that of `value`.
    let is_read = read(&operand.is_in_memory) == 0
        || unsafe { copy_from((&raw mut value).cast(), value, size) };
    let unused = 64 - size * 8;
    value = match read(&operand.is_signed) {
        0 => value << unused >> unused,
        _ => ((value << unused) as i64 >> unused) as u64,
    };
    argument(draft, position as usize).write(value);
    is_read.into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_probe_string(draft: u32, position: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let address = known_argument(draft, position as usize);
    let space = if (address as i64) < 0 { strings::KERNEL } else { strings::USER };
    add_text(draft.index, position, address, space)
}

/// Returns zero for an argument that could not be read.
#[inline(always)]
fn known_argument(draft: Draft, position: usize) -> u64 {
    let is_known =
        ARGUMENTS_OFFSET + position * 8 < member!(draft.header(), payload_len).read().into();
    if is_known { argument(draft, position).read() } else { 0 }
}

impl HitSource for ProbeHit {
    /// The payload ends before the first argument that cannot be read.
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let (excerpt, len) =
            (member!(draft.buffer, excerpt), setting!(kernel.regs_ip) + REGISTERS_REACH);
        // SAFETY: the excerpt has room for the registers.
        unsafe { bpf_probe_read_kernel(excerpt.raw(), len, self.0) };
        let copied = |&position: &u32| copy_operand(draft.index, position) != 0;
        let count = (0..setting!(probe.readable)).take_while(copied).count();
        call_id::write(draft, frame::registers_of(self.0));
        draft.set_payload_len(ARGUMENTS_OFFSET + count * size_of::<u64>());
        for position in 0..MAX_ARGUMENTS as u32 {
            if setting!(probe.strings) >> position & 1 != 0 {
                add_probe_string(draft.index, position);
            }
        }
    }

    #[inline(always)]
    fn accept(&self, draft: Draft) {
        let object = |role: u8| Some(known_argument(draft, role.checked_sub(1)?.into()));
        for watchpoint in 0..MAX_HEAP_WATCHPOINTS {
            if let Some(object) = object(setting!(probe.disarms[watchpoint])) {
                heap::release_object(
                    watchpoint as u32,
                    object,
                    member!(draft.header(), pid).read(),
                );
            }
            if let Some(object) = object(setting!(probe.arms[watchpoint])) {
                // A hit that is not recorded has no time yet.
                let ts = Some(member!(draft.header(), ts).read())
                    .filter(|&it| it != 0)
                    .unwrap_or_else(now);
                heap::choose_object(
                    watchpoint as u32,
                    object,
                    member!(draft.header(), pid).read(),
                    ts,
                );
            }
        }
    }
}
