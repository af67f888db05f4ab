//! Every `syscalls:*` event, through the two tracepoints that all system calls pass.

use aya_ebpf::helpers::generated::bpf_task_pt_regs;
use tripline_common::record::{flag, meta};
use tripline_common::settings::{EventSettings, MAX_SYSCALLS, SYSCALL_ARGS, compat, feature};
use tripline_common::shared::task::REREAD;

use super::SHARE;
use crate::asm::{context_u64, opaque};
use crate::lookup::files;
use crate::lookup::files::argument;
use crate::map_ptr::set;
use crate::memory::load;
use crate::record::draft::Draft;
use crate::record::stack::CacheableStack;
use crate::record::strings;
use crate::record::strings::add_text;
use crate::scope::{Hit, Mark};
use crate::settings::{SETTINGS, has, read};
use crate::task::TaskPtr;
use crate::writer::HitSource;
use crate::{BpfContext, writer};

/// Makes a program's two entry points. The raw one is faster; the other is for kernels that would
/// preempt it, and then skip it for every other task on that CPU.
macro_rules! entry_points {
    ($body:ident, $raw:ident, $section:literal, $perf:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $raw(context: BpfContext) -> u32 {
            $body::<true>(SyscallContext(context));
            0
        }

        #[unsafe(no_mangle)]
        #[unsafe(link_section = "tracepoint")]
        extern "C" fn $perf(context: BpfContext) -> u32 {
            $body::<false>(SyscallContext(context));
            SHARE
        }
    };
}

entry_points!(enter, tl_enter_raw, "tp_btf/sys_enter", tl_enter_perf);
entry_points!(exit, tl_exit_raw, "tp_btf/sys_exit", tl_exit_perf);
entry_points!(reread, tl_reread_raw, "tp_btf/sys_exit", tl_reread_perf);

/// A raw context is the registers, then the number or the result. That of `raw_syscalls:*` is a
/// prefix, the number, and then the arguments or the result.
#[derive(Clone, Copy)]
struct SyscallContext<const RAW: bool>(BpfContext);

impl<const RAW: bool> SyscallContext<RAW> {
    #[inline(always)]
    fn registers(self, task: TaskPtr) -> u64 {
        // SAFETY: it takes the current task, and the kernels that need it have it.
        if RAW { context_u64::<0>(self.0) } else { unsafe { bpf_task_pt_regs(task.0 as _) as u64 } }
    }

    #[inline(always)]
    fn number_on_entry(self) -> u32 {
        context_u64::<8>(self.0) as u32
    }

    #[inline(always)]
    fn number_on_exit(self) -> u32 {
        match RAW {
            true => load(context_u64::<0>(self.0), setting!(kernel.regs_syscall)),
            false => context_u64::<8>(self.0) as u32,
        }
    }

    #[inline(always)]
    fn result(self) -> u64 {
        if RAW { context_u64::<8>(self.0) } else { context_u64::<16>(self.0) }
    }
}

#[inline(always)]
fn enter<const RAW: bool>(call: SyscallContext<RAW>) {
    if let Some((event, hit)) = traced(call, call.number_on_entry(), true) {
        let entry = SyscallEntry { event, registers: call.registers(hit.task) };
        writer::write(call.0, hit, read(&event.number), read(&event.filter), &entry);
    }
}

#[inline(always)]
fn exit<const RAW: bool>(call: SyscallContext<RAW>) {
    if let Some((event, hit)) = traced(call, call.number_on_exit(), true) {
        let exit = SyscallExit { event, result: call.result() };
        writer::write(call.0, hit, read(&event.number), read(&event.filter), &exit);
    }
}

/// A program cannot fault a page in, or read a directory, but by the call's exit the kernel has.
#[inline(always)]
fn reread<const RAW: bool>(call: SyscallContext<RAW>) {
    if let Some((event, hit)) = traced(call, call.number_on_exit(), false)
        && take_reread_mark(hit.task)
    {
        let strings =
            RereadArguments { event, registers: call.registers(hit.task), result: call.result() };
        writer::write(call.0, hit, meta::REREAD, 0, &strings);
    }
}

#[inline(always)]
pub fn take_reread_mark(task: TaskPtr) -> bool {
    let mark = Mark::of(task.global_tid()).filter(|mark| mark.get() & REREAD != 0);
    mark.inspect(|mark| mark.set(mark.get() & !REREAD)).is_some()
}

#[inline(always)]
fn slot(number: usize) -> &'static EventSettings {
    &SETTINGS.syscalls[opaque(number) % MAX_SYSCALLS]
}

/// The call's event and its hit, if the call is traced and the task is in scope.
/// With `counts`, a 32-bit call that cannot be recorded is counted as lost.
#[inline(always)]
fn traced<const RAW: bool>(
    call: SyscallContext<RAW>,
    number: u32,
    counts: bool,
) -> Option<(&'static EventSettings, Hit)> {
    if number >= compat::FIRST_OPERATION.into() {
        return None;
    }
    let event = slot(number as usize);
    let (is_traced, mut route) = (read(&event.traced) != 0, read(&event.compat));
    if !is_traced && route == 0 {
        return None;
    }
    let hit = Hit::of_current_task()?;
    if !hit.task.in_32_bit_syscall() {
        return is_traced.then_some((event, hit));
    }
    if route & compat::MULTIPLEXED != 0 {
        let first: u64 = load(call.registers(hit.task), setting!(kernel.regs_compat_arguments[0]));
        route = read(&slot((route + first as u16 % compat::OPERATIONS).into()).compat);
    }
    let event = slot(route.into());
    if counts && route & (compat::ROUTED | compat::SHOWN) == compat::ROUTED {
        crate::loss::count_unobservable(read(&event.number).into());
    }
    (has(feature::FILE_LOOKUPS) && route & compat::SHOWN != 0).then_some((event, hit))
}

#[inline(always)]
fn copy_arguments(draft: Draft, registers: u64) {
    let arguments = draft.payload().cast::<u64>();
    let copy = |offsets: &'static [u32; SYSCALL_ARGS], mask: u64| {
        for (position, offset) in offsets.iter().enumerate() {
            let value = load::<u64>(registers, read(offset)) & mask;
            set(arguments.offset(position), value);
        }
    };
    copy(&SETTINGS.kernel.regs_arguments, u64::MAX);
    if has(feature::FILE_LOOKUPS) && TaskPtr::current().in_32_bit_syscall() {
        copy(&SETTINGS.kernel.regs_compat_arguments, u32::MAX.into());
    }
}

/// Adds the arguments in the mask `strings`. Returns a mask of those that may be readable later.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_string_arguments(draft: u32, strings: u32) -> u32 {
    let Some(draft) = Draft::at(draft).filter(|_| has(feature::STRINGS)) else { return 0 };
    let mut masks = 0;
    for position in 0..SYSCALL_ARGS as u32 {
        if opaque(strings as usize) >> position & 1 != 0 {
            masks |= add_string_argument(draft.index, position) << position;
        }
    }
    masks
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_string_argument(draft: u32, position: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let address = argument(draft, position);
    (add_text(draft.index, position, address, strings::USER) == strings::UNREADABLE && address != 0)
        .into()
}

struct SyscallEntry {
    event: &'static EventSettings,
    registers: u64,
}

impl HitSource for SyscallEntry {
    #[inline(always)]
    fn cacheable_stack(&self) -> Option<CacheableStack> {
        Some(CacheableStack::SyscallEntry)
    }

    #[inline(always)]
    fn describe(&self, draft: Draft) {
        copy_arguments(draft, self.registers);
        draft.set_payload_len(usize::from(read(&self.event.arguments)) * size_of::<u64>());
        if !has(feature::STRINGS) || read(&self.event.strings) == 0 {
            return;
        }
        if add_string_arguments(draft.index, read(&self.event.strings).into()) != 0 {
            draft.add_flags(flag::REREAD_DUE);
        }
    }

    #[inline(always)]
    fn is_unwanted(&self, draft: Draft) -> bool {
        files::has_none(draft, self.event)
    }

    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        if files::add_on_entry(draft, self.event) {
            draft.add_flags(flag::REREAD_DUE);
        }
        if has(feature::STRINGS | feature::FILE_LOOKUPS)
            && draft.flags() & flag::REREAD_DUE != 0
            && let Some(mark) = Mark::of(TaskPtr::current().global_tid())
        {
            mark.set(mark.get() | REREAD);
        }
    }
}

struct SyscallExit {
    event: &'static EventSettings,
    result: u64,
}

impl HitSource for SyscallExit {
    /// A new task leaves the kernel by another way.
    #[inline(always)]
    fn cacheable_stack(&self) -> Option<CacheableStack> {
        (self.result != 0 || read(&self.event.starts_tasks) == 0)
            .then_some(CacheableStack::SyscallExit)
    }

    #[inline(always)]
    fn describe(&self, draft: Draft) {
        draft.payload().cast::<u64>().write(self.result);
        draft.set_payload_len(size_of::<u64>());
    }
}

struct RereadArguments {
    event: &'static EventSettings,
    registers: u64,
    result: u64,
}

impl HitSource for RereadArguments {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        copy_arguments(draft, self.registers);
        draft.set_payload_len(SYSCALL_ARGS * size_of::<u64>());
        add_string_arguments(draft.index, read(&self.event.strings).into());
        files::add_on_exit(draft, self.event, self.result);
    }
}
