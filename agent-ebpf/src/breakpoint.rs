//! Hardware breakpoints. The kernel scopes these itself.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use tripline_common::record::{section, state};

use crate::Context;
use crate::asm::context_u64;
use crate::draft::Draft;
use crate::scope::Hit;
use crate::writer::{self, Source};

/// Where `ip` is in `pt_regs`.
const X86_IP: u32 = 128;

#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
extern "C" fn tl_breakpoint(context: Context) -> u32 {
    if let Some(hit) = Hit::of_current_task() {
        writer::write(context, hit, setting!(event.number), setting!(event.filter), &Trap(context));
    }
    0
}

struct Trap(Context);

impl Source for Trap {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let (address, len) = (setting!(watch.address), setting!(watch.len) as u32);
        let words = draft.payload().cast::<u64>();
        // SAFETY: the payload has room for two words, and `len` is at most one.
        let read = unsafe {
            words.write(address);
            words.add(1).write(0);
            len != 0 && bpf_probe_read_user(words.add(1).cast(), len, address as _) == 0
        };
        draft.set_payload_len(if read { 16 } else { 8 });
    }

    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        let ip = match setting!(kernel.regs_ip) {
            X86_IP => context_u64::<128>(self.0),
            _ => context_u64::<256>(self.0),
        };
        let kind = if (ip as i64) < 0 { section::KERNEL_STACK } else { section::USER_STACK };
        if let Some(room) = draft.begin_section(kind, 0) {
            // SAFETY: the section has room for a word.
            unsafe { room.cast::<u64>().write(ip) };
            draft.advance(size_of::<u64>());
            draft.finish_section(state::WHOLE);
        }
    }
}
