//! A tracepoint through its raw form, which the kernel never skips for another program's sake. A
//! raw program gets the tracepoint's arguments, so a recipe says how to make its fields of them.

use aya_ebpf::helpers::generated::{
    bpf_jiffies64, bpf_probe_read_kernel, bpf_probe_read_kernel_str,
};
use tripline_common::settings::{MAX_INGREDIENTS, ingredient};

use crate::Context;
use crate::asm::{context_u64, opaque};
use crate::draft::Draft;
use crate::memory::peek;
use crate::scope::Hit;
use crate::tracepoint::PREFIX;
use crate::writer::{self, Source};

const MAX_STRING_LEN: u32 = 256;

#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_recipe(context: Context) -> u32 {
    let hit = match setting!(tracepoint.subject) {
        0 => Hit::of_current_task(),
        _ => Hit::about(peek(context_u64::<0>(context), setting!(kernel.task_pid))),
    };
    if let Some(hit) = hit {
        writer::write(context, hit, setting!(event.number), setting!(event.filter), &Cook(context));
    }
    0
}

/// A load past the tracepoint's last argument would fail the attach. A verifier may lose track of
/// constants inside a loop, so these come first.
#[inline(always)]
fn arguments(context: Context) -> [u64; 3] {
    let last = setting!(last_argument);
    [
        context_u64::<0>(context),
        if last >= 1 { context_u64::<8>(context) } else { 0 },
        if last >= 2 { context_u64::<16>(context) } else { 0 },
    ]
}

#[inline(always)]
pub fn last_argument(context: Context) -> u64 {
    pick(arguments(context), setting!(last_argument) as u8)
}

#[inline(always)]
fn pick([first, second, third]: [u64; 3], position: u8) -> u64 {
    match position {
        0 => first,
        1 => second,
        _ => third,
    }
}

struct Cook(Context);

impl Source for Cook {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let (payload, arguments) = (draft.payload(), arguments(self.0));
        let mut len = usize::from(setting!(tracepoint.fixed_end) as u8) - PREFIX;
        for index in 0..MAX_INGREDIENTS {
            let kind = setting!(recipe[index].kind);
            if kind == ingredient::END {
                break;
            }
            let field = payload.wrapping_add(setting!(recipe[index].field).into());
            let size = setting!(recipe[index].size);
            let mut value = pick(arguments, setting!(recipe[index].argument))
                .wrapping_add(setting!(recipe[index].offset).into());
            // SAFETY: the payload has room for any field, and for a string after the last.
            unsafe {
                match kind {
                    ingredient::MEMBER => {
                        bpf_probe_read_kernel(field.cast(), size.into(), value as _);
                        continue;
                    }
                    ingredient::STRING | ingredient::STRING_POINTER => {
                        let from = if kind == ingredient::STRING { value } else { peek(value, 0) };
                        let to = payload.add(opaque(len) % 256);
                        let copied =
                            bpf_probe_read_kernel_str(to.cast(), MAX_STRING_LEN, from as _);
                        let copied = copied.max(0) as usize;
                        value = (copied << 16 | (len + PREFIX)) as u64;
                        len += copied;
                    }
                    ingredient::JIFFIES => value = bpf_jiffies64(),
                    ingredient::ONE => value = 1,
                    _ => {}
                }
                match size {
                    1 => field.write(value as u8),
                    4 => field.cast::<u32>().write(value as u32),
                    _ => field.cast::<u64>().write(value),
                }
            }
        }
        draft.set_payload_len(len);
    }
}
