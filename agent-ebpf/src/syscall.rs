//! Every `syscalls:*` event, through the two tracepoints that all system calls pass.

use aya_ebpf::helpers::generated::bpf_task_pt_regs;
use tripline_common::record::{flag, meta};
use tripline_common::settings::{Event, MAX_SYSCALLS, SYSCALL_ARGS, compat, feature};
use tripline_common::shared::task::REREAD;

use crate::asm::{context_u64, opaque};
use crate::draft::Draft;
use crate::memory::load;
use crate::scope::{Hit, Mark};
use crate::settings::{SETTINGS, has, read};
use crate::stack::Doorway;
use crate::strings::{self, add_text};
use crate::task::Current;
use crate::tracepoint::SHARE;
use crate::writer::{self, Source};
use crate::{Context, files};

/// Makes a program's two entry points. The raw one is faster; the other is for kernels that would
/// preempt it, and then skip it for every other task on that CPU.
macro_rules! entry_points {
    ($body:ident, $raw:ident, $section:literal, $perf:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $raw(context: Context) -> u32 {
            $body::<true>(Call(context));
            0
        }

        #[unsafe(no_mangle)]
        #[unsafe(link_section = "tracepoint")]
        extern "C" fn $perf(context: Context) -> u32 {
            $body::<false>(Call(context));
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
struct Call<const RAW: bool>(Context);

impl<const RAW: bool> Call<RAW> {
    #[inline(always)]
    fn registers(self, task: Current) -> u64 {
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
fn enter<const RAW: bool>(call: Call<RAW>) {
    if let Some((event, hit)) = traced(call, call.number_on_entry(), true) {
        let entry = Entry { event, registers: call.registers(hit.task) };
        writer::write(call.0, hit, read(&event.number), read(&event.filter), &entry);
    }
}

#[inline(always)]
fn exit<const RAW: bool>(call: Call<RAW>) {
    if let Some((event, hit)) = traced(call, call.number_on_exit(), true) {
        let exit = Exit { event, result: call.result() };
        writer::write(call.0, hit, read(&event.number), read(&event.filter), &exit);
    }
}

/// A program cannot fault a page in, or read a directory, but by the call's exit the kernel has.
#[inline(always)]
fn reread<const RAW: bool>(call: Call<RAW>) {
    if let Some((event, hit)) = traced(call, call.number_on_exit(), false)
        && take_reread_mark(hit.task)
    {
        let strings = Reread { event, registers: call.registers(hit.task), result: call.result() };
        writer::write(call.0, hit, meta::REREAD, 0, &strings);
    }
}

#[inline(always)]
pub fn take_reread_mark(task: Current) -> bool {
    let mark = Mark::of(task.global_tid()).filter(|mark| mark.get() & REREAD != 0);
    mark.inspect(|mark| mark.set(mark.get() & !REREAD)).is_some()
}

#[inline(always)]
fn slot(number: usize) -> &'static Event {
    &SETTINGS.syscalls[opaque(number) % MAX_SYSCALLS]
}

/// With `counts`, a 32-bit call that cannot be recorded is counted as lost.
#[inline(always)]
fn traced<const RAW: bool>(
    call: Call<RAW>,
    number: u32,
    counts: bool,
) -> Option<(&'static Event, Hit)> {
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
        writer::count_unobservable(read(&event.number).into());
    }
    (has(feature::DIRECTORIES) && route & compat::SHOWN != 0).then_some((event, hit))
}

#[inline(always)]
fn copy_arguments(draft: Draft, registers: u64) {
    let arguments = draft.payload().cast::<u64>();
    let copy = |offsets: &'static [u32; SYSCALL_ARGS], mask: u64| {
        for (position, offset) in offsets.iter().enumerate() {
            let value = load::<u64>(registers, read(offset)) & mask;
            // SAFETY: the payload has room for them all.
            unsafe { arguments.add(position).write_volatile(value) };
        }
    };
    copy(&SETTINGS.kernel.regs_arguments, u64::MAX);
    if has(feature::DIRECTORIES) && Current::get().in_32_bit_syscall() {
        copy(&SETTINGS.kernel.regs_compat_arguments, u32::MAX.into());
    }
}

#[inline(always)]
pub fn argument(draft: Draft, position: u32) -> u64 {
    // SAFETY: `copy_arguments` put it there.
    unsafe { draft.payload().cast::<u64>().add(opaque(position as usize) % 8).read() }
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

struct Entry {
    event: &'static Event,
    registers: u64,
}

impl Source for Entry {
    #[inline(always)]
    fn doorway(&self) -> Option<Doorway> {
        Some(Doorway::SyscallEntry)
    }

    #[inline(always)]
    fn describe(&self, draft: Draft) {
        copy_arguments(draft, self.registers);
        draft.set_payload_len(usize::from(read(&self.event.arguments)) * size_of::<u64>());
        if !has(feature::STRINGS) || read(&self.event.strings) == 0 {
            return;
        }
        if add_string_arguments(draft.index, read(&self.event.strings).into()) != 0 {
            draft.header().flags |= flag::REREAD_DUE;
        }
    }

    #[inline(always)]
    fn is_unwanted(&self, draft: Draft) -> bool {
        files::has_none(draft, self.event)
    }

    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        if files::add_on_entry(draft, self.event) {
            draft.header().flags |= flag::REREAD_DUE;
        }
        if has(feature::STRINGS | feature::DIRECTORIES)
            && draft.header().flags & flag::REREAD_DUE != 0
            && let Some(mark) = Mark::of(Current::get().global_tid())
        {
            mark.set(mark.get() | REREAD);
        }
    }
}

struct Exit {
    event: &'static Event,
    result: u64,
}

impl Source for Exit {
    /// A new task leaves the kernel by another way.
    #[inline(always)]
    fn doorway(&self) -> Option<Doorway> {
        (self.result != 0 || read(&self.event.starts_tasks) == 0).then_some(Doorway::SyscallExit)
    }

    #[inline(always)]
    fn describe(&self, draft: Draft) {
        // SAFETY: the payload has room for a word.
        unsafe { draft.payload().cast::<u64>().write(self.result) };
        draft.set_payload_len(size_of::<u64>());
    }
}

struct Reread {
    event: &'static Event,
    registers: u64,
    result: u64,
}

impl Source for Reread {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        copy_arguments(draft, self.registers);
        draft.set_payload_len(SYSCALL_ARGS * size_of::<u64>());
        add_string_arguments(draft.index, read(&self.event.strings).into());
        files::add_on_exit(draft, self.event, self.result);
    }
}
