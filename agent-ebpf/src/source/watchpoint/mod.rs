//! Hardware breakpoints, and the values of what they watch.

pub mod heap;
pub mod hooks;

use aya_ebpf::bindings::BPF_NOEXIST;
use tripline_common::arm64;
use tripline_common::record::padded;
use tripline_common::shared::EventCounters;
use tripline_common::watchpoint::{MAX_LEN, VariableKey, WatchedVariable, is};

use super::sample::Interrupt;
use crate::asm::opaque;
use crate::cpu::{announce, counters, now, this_cpu};
use crate::map_ptr::{MapLookup, MapPtr, atomic_add, get, member, set};
use crate::maps::{CPUS, VARIABLES};
use crate::memory::{copy_from, peek};
use crate::record::draft::Draft;
use crate::scope::Hit;
use crate::settings::is_x86;
use crate::task::{TaskPtr, local_pid};
use crate::writer::HitSource;
use crate::{BpfContext, writer};

type WatchedBytes = [u64; MAX_LEN / 8];

#[inline(always)]
pub fn watchpoint_is(flag: u16) -> bool {
    setting!(watchpoint.flags) & flag != 0
}

#[inline(always)]
pub fn key(task: u64) -> VariableKey {
    let pid = if watchpoint_is(is::IN_KERNEL) { 0 } else { local_pid(task) };
    VariableKey { pid, event: setting!(event.number).into() }
}

/// Runs at each trap, even for threads out of scope, since their writes are the next hit's `old`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
extern "C" fn tl_watch(context: BpfContext) -> u32 {
    let Some(counters) = counters(this_cpu(), setting!(event.number)) else { return 0 };
    atomic_add(member!(counters, runs), 1);
    crate::rate_limit::report_traps(get(member!(counters, runs)));
    let interrupt = Interrupt::of(context);
    if watchpoint_is(is::SPREAD) && is_repeat(&interrupt, counters)
        || is_retry(&interrupt, counters)
    {
        return 0;
    }
    let variable = variable();
    let address = match variable {
        _ if !watchpoint_is(is::NAMED) => setting!(watchpoint.address),
        Some(it) if heap::holds(get(member!(it, serial))) && !is_loading(&interrupt) => {
            get(member!(it, address))
        }
        _ => return 0,
    };
    let mut trap = Trap { interrupt, address, values: [WatchedBytes::default(); 2], known: 0 };
    if setting!(watchpoint.len) != 0 {
        trap.read_values(variable, counters);
    }
    if let Some(hit) = Hit::of_current_task() {
        writer::write(context, hit, setting!(event.number), setting!(event.filter), &trap);
    }
    0
}

/// The agent runs this when it arms a watchpoint on the kernel's memory.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_watch_seed(_: BpfContext) -> u32 {
    if let Some(variable) = variable() {
        let (to, address) = (member!(variable, value).raw().cast(), setting!(watchpoint.address));
        // SAFETY: no watchpoint is longer than a value.
        let is_known = unsafe { copy_from(to, address, setting!(watchpoint.len)) };
        set(member!(variable, known), is_known.into());
    }
    0
}

/// The current process's variable. A watchpoint by address makes one at its first hit there.
#[inline(always)]
fn variable() -> Option<MapPtr<WatchedVariable>> {
    let key = key(TaskPtr::current().0);
    if !watchpoint_is(is::NAMED) && VARIABLES.at(key).is_none() {
        let _ = VARIABLES.insert(key, WatchedVariable::default(), BPF_NOEXIST.into());
    }
    VARIABLES.at(key)
}

/// Before Linux 5.13 a breakpoint survives an exec, and the kernel can hit it while it lays out
/// the new program, before the hook that ends the watchpoint has run.
#[inline(always)]
fn is_loading(interrupt: &Interrupt) -> bool {
    let mm = || peek(TaskPtr::current().0, setting!(kernel.task_mm));
    interrupt.is_in_kernel() && peek::<u64>(mm(), setting!(kernel.mm_arg_end)) == 0
}

/// Whether another of the watchpoint's slots has just reported this same trap. The same registers
/// mean the same access, and a loop that repeats it comes back to the first slot.
#[inline(always)]
fn is_repeat(interrupt: &Interrupt, counters: MapPtr<EventCounters>) -> bool {
    let mut digest = u64::from(TaskPtr::current().global_tid());
    for word in 0..=(setting!(kernel.regs_ip) / 8).min(32) {
        digest = (digest ^ peek::<u64>(interrupt.registers, word * 8))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        digest ^= digest >> 32;
    }
    let slot = interrupt.perf_event();
    if get(member!(counters, trap_digest)) == digest && get(member!(counters, trap_slot)) != slot {
        return true;
    }
    set(member!(counters, trap_digest), digest);
    set(member!(counters, trap_slot), slot);
    false
}

#[inline(always)]
fn instruction(interrupt: &Interrupt) -> u32 {
    let mut instruction = 0u32;
    // SAFETY: the length is that of `instruction`.
    unsafe { copy_from((&raw mut instruction).cast(), interrupt.ip, size_of::<u32>() as u32) };
    instruction
}

/// On arm64 the trap itself makes an exclusive store fail, so its thread tries for ever. This calls
/// for the agent to let it through, and says whether it is already waiting for that.
#[inline(always)]
fn is_retry(interrupt: &Interrupt, counters: MapPtr<EventCounters>) -> bool {
    if is_x86() || !arm64::is_exclusive(instruction(interrupt)) {
        return false;
    }
    let is_retry = get(member!(counters, stuck_since)) != 0;
    if !is_retry {
        set(member!(counters, stuck_since), now());
    }
    if let Some(cpu) = CPUS.at(this_cpu()) {
        announce(cpu);
    }
    is_retry
}

struct Trap {
    interrupt: Interrupt,
    address: u64,
    /// What memory holds, and the other value: on x86 the old one, and on arm64 the new.
    values: [WatchedBytes; 2],
    /// How many of those are known.
    known: usize,
}

impl Trap {
    #[inline(always)]
    fn read_values(
        &mut self,
        variable: Option<MapPtr<WatchedVariable>>,
        counters: MapPtr<EventCounters>,
    ) {
        self.known = self.read_memory(counters).into();
        if !is_x86() {
            if self.known != 0 && self.predict() {
                self.known = 2;
            }
        } else if let Some(variable) = variable {
            self.values[1] = member!(variable, value).read();
            member!(variable, value).write(self.values[0]);
            let was_known = get(member!(variable, known)) as usize;
            set(member!(variable, known), self.known as u64);
            self.known += self.known & was_known;
        }
    }

    /// Reads the variable, byte by byte if that read is itself counted: how often a longer read
    /// traps depends on the CPU, but a byte traps exactly once.
    #[inline(always)]
    fn read_memory(&mut self, counters: MapPtr<EventCounters>) -> bool {
        let (to, len) = (self.values[0].as_mut_ptr().cast::<u8>(), setting!(watchpoint.len));
        if !watchpoint_is(is::SELF_COUNTING) || self.interrupt.is_in_kernel() {
            // SAFETY: no watchpoint is longer than a value.
            return unsafe { copy_from(to, self.address, len) };
        }
        (0..len as usize).all(|at| {
            atomic_add(member!(counters, runs), 1);
            // SAFETY: as above.
            let is_read = unsafe { copy_from(to.wrapping_add(at), self.address + at as u64, 1) };
            atomic_add(member!(counters, runs), if is_read { 0 } else { -1 });
            is_read
        })
    }

    /// Works out what the trapped instruction will leave in the variable.
    #[inline(always)]
    fn predict(&mut self) -> bool {
        let (instruction, registers) = (instruction(&self.interrupt), self.interrupt.registers);
        let register = |number| peek(registers, number as u32 * 8);
        let Some(store) = arm64::store(instruction, register) else { return false };
        // The top byte of a pointer may be a tag.
        let start = (store.address.wrapping_sub(self.address) << 8) as i64 >> 8;
        for word in 0..MAX_LEN / 8 {
            let offset = start - word as i64 * 8;
            self.values[1][word] = overlay(self.values[0][word], offset, store.value, store.len);
        }
        true
    }
}

/// `word`, after `len` bytes of `value` are stored this far from its start.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn overlay(word: u64, offset: i64, value: u64, len: u64) -> u64 {
    let (len, offset) = (opaque(len as usize), opaque(offset as usize) as i64);
    if len == 0 || !(-7..8).contains(&offset) {
        return word;
    }
    let place = |bits: u64| if offset < 0 { bits >> (-offset * 8) } else { bits << (offset * 8) };
    let mask = place(u64::MAX >> (64 - len.min(8) * 8));
    word & !mask | place(value) & mask
}

impl HitSource for Trap {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let (payload, stride) = (draft.payload(), padded(setting!(watchpoint.len) as usize));

        payload.cast::<u64>().write(self.address);
        payload.offset(8).cast::<WatchedBytes>().write(self.values[0]);
        payload.offset(8 + stride).cast::<WatchedBytes>().write(self.values[1]);
        draft.set_payload_len(8 + stride * self.known);
        self.interrupt.note_mode(draft);
    }

    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        self.interrupt.add_frame(draft);
    }
}

/// Shows how the kernel treats a breakpoint that has a program.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
extern "C" fn tl_watch_trial(_: BpfContext) -> u32 {
    0
}
