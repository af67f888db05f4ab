//! Follows a probed function's calls through the jumps by which they leave it.
//!
//! A jump notes its call under its frame, and a later probe in that frame reports the return. An
//! exception leaves the note behind, so whatever starts a new call in the frame forgets it first.

use tripline_common::probe::{CallKey, PAGE_OFFSETS, Role, TailCall, WANTED_SITES, progress};

use super::frame::{self, call_frame, return_address, saved_registers, user_bytes};
use crate::BpfContext;
use crate::asm::opaque;
use crate::loss::count_unobservable;
use crate::map_ptr::{MapLookup, MapPtr, get, member, set};
use crate::maps::{DISPLACED_CALLS, RETURN_SITES, TAIL_CALLS};
use crate::memory::peek;
use crate::scope::Hit;
use crate::settings::is_x86;
use crate::task::{TaskPtr, local_pid};

/// What uprobes are made of: `int3`, and `brk #5`.
const X86_BREAKPOINT: u64 = 0xcc;
const ARM_BREAKPOINT: u64 = 0xd420_00a0;
const MAX_INSTRUCTION_LEN: u64 = 15;

/// The program of the roles that report nothing. The context is the probed code's `pt_regs`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
extern "C" fn tl_tail_call(context: BpfContext) -> u32 {
    super::stay_on_task_stack(context);
    let Some(hit) = Hit::of_current_task() else { return 0 };
    let call = TailCallSlot::at(frame::registers_of(context), setting!(event.number));
    let role = setting!(probe.role);
    if role == Role::CallSite {
        // The same instruction can also be the return site of the call before it.
        let ip: u64 = peek(call.registers, setting!(kernel.regs_ip));
        let returns_after = |note: MapPtr<TailCall>| {
            get(member!(note, return_address)).wrapping_sub(ip + 1) < MAX_INSTRUCTION_LEN
        };
        if call.any_note().or(TAIL_CALLS.at(&call.key)).is_some_and(returns_after) {
            call.forget();
        }
    } else if role == Role::CalleeEntry {
        match call.note() {
            Some(note) if get(member!(note, progress)) != progress::ARRIVED => {
                set(member!(note, progress), progress::ARRIVED);
            }
            _ => call.forget(),
        }
    } else if role == Role::CalleeJump {
        call.note().inspect(|&note| set(member!(note, progress), progress::JUMPING));
    } else if role != Role::CalleeUnknownJump || call.note().is_some() {
        let is_followed =
            role == Role::Jump || role == Role::SelfJump || call.has_return_site(hit.task);
        call.forget();
        let progress = if role == Role::Jump { progress::LEFT } else { progress::JUMPING };
        if !(is_followed && call.write_note(progress)) {
            count_unobservable(call.key.event);
        }
    }
    0
}

/// Whether a probe that reports has met the end of one of its function's calls.
#[inline(always)]
pub fn is_reported(context: BpfContext) -> bool {
    setting!(probe.role) == Role::Hit || ends_call(frame::registers_of(context)) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ends_call(registers: u64) -> u32 {
    let call = TailCallSlot::at(registers, setting!(event.number));
    let is_reported = setting!(probe.role) == Role::Return || call.note().is_some();
    if !is_reported && TAIL_CALLS.at(&call.key).is_some_and(|note| call.returns_as(note)) {
        // Either the function has clobbered a callee-saved register, or this is another fiber's call.
        count_unobservable(call.key.event);
    }
    call.forget();
    is_reported.into()
}

/// Whether a tail call has led back to the function's entry, where its call goes on.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn continues_call(registers: u64) -> u32 {
    let call = TailCallSlot::at(registers, setting!(probe.return_event));
    let Some(note) = call.note() else { return 0 };
    let is_jumping = get(member!(note, progress)) == progress::JUMPING;
    call.forget();
    is_jumping.into()
}

/// Where the running call's note would be. A frame has one, and others in `DISPLACED_CALLS`.
struct TailCallSlot {
    registers: u64,
    saved_registers: u64,
    key: CallKey,
}

impl TailCallSlot {
    #[inline(always)]
    fn at(registers: u64, event: u16) -> Self {
        let key = frame::key(call_frame(registers), event);
        Self { registers, saved_registers: saved_registers(registers), key }
    }

    #[inline(always)]
    fn displaced_key(&self, saved_registers: u64) -> CallKey {
        CallKey { frame: self.key.frame ^ saved_registers, ..self.key }
    }

    #[inline(always)]
    fn any_note(&self) -> Option<MapPtr<TailCall>> {
        let is_own =
            |&note: &MapPtr<TailCall>| get(member!(note, saved_registers)) == self.saved_registers;
        let displaced = || DISPLACED_CALLS.at(&self.displaced_key(self.saved_registers));
        TAIL_CALLS.at(&self.key).filter(is_own).or_else(displaced)
    }

    #[inline(always)]
    fn returns_as(&self, note: MapPtr<TailCall>) -> bool {
        get(member!(note, return_address)) == return_address(self.registers)
    }

    #[inline(always)]
    fn note(&self) -> Option<MapPtr<TailCall>> {
        self.any_note().filter(|&note| self.returns_as(note))
    }

    #[inline(always)]
    fn write_note(&self, progress: u64) -> bool {
        let (return_address, saved_registers) =
            (return_address(self.registers), self.saved_registers);
        let note = TailCall { return_address, saved_registers, progress };
        TAIL_CALLS.insert(&self.key, &note, 0).is_ok()
    }

    /// Empties the frame. Another call's note is set aside, since its fiber may yet resume.
    #[inline(always)]
    fn forget(&self) {
        if let Some(note) = TAIL_CALLS.at(&self.key) {
            let saved_registers = get(member!(note, saved_registers));
            if saved_registers != self.saved_registers {
                let (return_address, progress) =
                    (get(member!(note, return_address)), get(member!(note, progress)));
                let copy = TailCall { return_address, saved_registers, progress };
                let _ = DISPLACED_CALLS.insert(self.displaced_key(saved_registers), &copy, 0);
            }
            let _ = TAIL_CALLS.remove(&self.key);
        }
        let _ = DISPLACED_CALLS.remove(self.displaced_key(self.saved_registers));
    }

    /// Whether the call's return address is probed. If not, this asks the agent to probe it.
    #[inline(always)]
    fn has_return_site(&self, task: TaskPtr) -> bool {
        let Some(sites) = RETURN_SITES.at(self.key.event) else { return false };
        let address = return_address(self.registers);
        let is_breakpoint = match is_x86() {
            true => user_bytes(address, 1) == X86_BREAKPOINT,
            false => user_bytes(address, 4) == ARM_BREAKPOINT,
        };
        let placed = member!(sites, placed).cast::<u8>();
        let mark = get(placed.offset(opaque(address as usize) % PAGE_OFFSETS));
        if is_breakpoint && mark != 0 {
            return true;
        }
        let slot = opaque((address ^ address >> 4) as usize) % WANTED_SITES;
        let wanted = member!(sites, wanted).cast::<u64>().offset(slot * 2);
        let pid = if setting!(session.pid_level) == 0 { self.key.pid } else { local_pid(task.0) };
        set(wanted.offset(1), pid.into());
        set(wanted, address);
        false
    }
}
