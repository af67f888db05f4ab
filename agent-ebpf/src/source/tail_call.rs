//! Follows a probed function's calls through the jumps by which they leave it.

use aya_ebpf::helpers::generated::{bpf_get_current_pid_tgid, bpf_probe_read_user};
use tripline_common::probe::{CallKey, PAGE_OFFSETS, Role, TailCall, WANTED_LANDINGS};

use crate::BpfContext;
use crate::asm::opaque;
use crate::loss::count_unobservable;
use crate::map_ptr::{MapLookup, MapPtr, get, member, set};
use crate::maps::{LANDINGS, TAIL_CALLS};
use crate::memory::peek;
use crate::scope::Hit;
use crate::settings::is_x86;
use crate::task::{TaskPtr, local_pid};

/// What uprobes are made of: `int3`, and `brk #5`.
const X86_BREAKPOINT: u64 = 0xcc;
const ARM_BREAKPOINT: u64 = 0xd420_00a0;
/// Where a goroutine has the upper end of its stack.
const STACK_TOP: u64 = 8;

/// For the roles that report nothing. The context is the probed code's `pt_regs`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
extern "C" fn tl_tail_call(context: BpfContext) -> u32 {
    let Some(hit) = Hit::of_current_task() else { return 0 };
    let (call, role) = (Call::at(context), setting!(probe.role));
    if role == Role::CalleeEntry {
        match call.noted() {
            Some(noted) if get(member!(noted, has_arrived)) == 0 => {
                set(member!(noted, has_arrived), 1);
            }
            _ => call.forget(),
        }
    } else if role != Role::CalleeEscape || call.noted().is_some() {
        let is_followed = role == Role::Jump || call.has_landing(hit.task);
        if !(is_followed && call.note()) {
            call.forget();
            count_unobservable(call.key.event);
        }
    }
    0
}

/// Whether a probe that reports has met the end of one of its function's calls.
#[inline(always)]
pub fn is_reported(context: BpfContext) -> bool {
    let role = setting!(probe.role);
    if role == Role::Hit {
        return true;
    }
    let call = Call::at(context);
    let Some(noted) = TAIL_CALLS.at(&call.key) else { return role == Role::Return };
    let is_same = get(member!(noted, return_address)) == call.return_address();
    call.forget();
    is_same || role == Role::Return
}

/// What a call's entry and return have in common. Go moves its stacks, but not its goroutines.
#[inline(always)]
pub fn frame(register: impl Fn(u32) -> u64) -> u64 {
    let stack_pointer = stack_pointer(&register);
    match setting!(probe.goroutine) {
        0 => stack_pointer,
        number => {
            let goroutine = register(u32::from(number - 1) * 8);
            let depth =
                user_bytes(goroutine.wrapping_add(STACK_TOP), 8).wrapping_sub(stack_pointer);
            // The odd factor spreads goroutines much further apart than a stack is deep.
            goroutine.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(depth)
        }
    }
}

/// As it was at the function's entry.
#[inline(always)]
fn stack_pointer(register: &impl Fn(u32) -> u64) -> u64 {
    register(setting!(kernel.regs_unwinding[1])).wrapping_sub(setting!(probe.popped).into())
}

/// Zero if they cannot be read.
#[inline(always)]
fn user_bytes(address: u64, len: u32) -> u64 {
    let mut word = 0u64;
    // SAFETY: the verifier checks that the word has the room.
    unsafe { bpf_probe_read_user((&raw mut word).cast(), len, address as _) };
    word
}

struct Call {
    registers: u64,
    key: CallKey,
}

impl Call {
    #[inline(always)]
    fn at(context: BpfContext) -> Self {
        let registers = context as u64;
        // SAFETY: it has no preconditions.
        let pid = (unsafe { bpf_get_current_pid_tgid() } >> 32) as u32;
        let frame = frame(|offset| peek(registers, offset));
        Self { registers, key: CallKey { frame, pid, event: setting!(event.number).into() } }
    }

    /// x86's `ret` leaves it on the stack, where the red zone keeps it from signal handlers.
    #[inline(always)]
    fn return_address(&self) -> u64 {
        match is_x86() {
            true => user_bytes(stack_pointer(&|offset| peek(self.registers, offset)), 8),
            false => peek(self.registers, setting!(kernel.regs_unwinding[3])),
        }
    }

    #[inline(always)]
    fn noted(&self) -> Option<MapPtr<TailCall>> {
        let noted = TAIL_CALLS.at(&self.key)?;
        (get(member!(noted, return_address)) == self.return_address()).then_some(noted)
    }

    #[inline(always)]
    fn note(&self) -> bool {
        let call = TailCall { return_address: self.return_address(), has_arrived: 0 };
        TAIL_CALLS.insert(&self.key, &call, 0).is_ok()
    }

    #[inline(always)]
    fn forget(&self) {
        let _ = TAIL_CALLS.remove(&self.key);
    }

    /// Asks the agent for one if it has none.
    #[inline(always)]
    fn has_landing(&self, task: TaskPtr) -> bool {
        let Some(landings) = LANDINGS.at(self.key.event) else { return false };
        let address = self.return_address();
        let is_breakpoint = match is_x86() {
            true => user_bytes(address, 1) == X86_BREAKPOINT,
            false => user_bytes(address, 4) == ARM_BREAKPOINT,
        };
        let placed = member!(landings, placed).cast::<u8>();
        let mark = get(placed.offset(opaque(address as usize) % PAGE_OFFSETS));
        if is_breakpoint && mark != 0 {
            return true;
        }
        let slot = opaque((address ^ address >> 4) as usize) % WANTED_LANDINGS;
        let wanted = member!(landings, wanted).cast::<u64>().offset(slot * 2);
        let pid = if setting!(session.pid_level) == 0 { self.key.pid } else { local_pid(task.0) };
        set(wanted.offset(1), pid.into());
        set(wanted, address);
        false
    }
}
