//! A tracepoint through its raw form, which the kernel never skips for another program's sake. A
//! raw program gets the tracepoint's arguments, so field mappings say how to make its fields.

use aya_ebpf::helpers::generated::{
    bpf_jiffies64, bpf_probe_read_kernel, bpf_probe_read_kernel_str,
};
use tripline_common::record::{section, state};
use tripline_common::settings::{
    MAX_FIELD_MAPPINGS, MAX_TASK_FIELD_MAPPINGS, feature, field_mapping,
};

use super::PREFIX;
use crate::asm::{context_u64, opaque};
use crate::map_ptr::MapPtr;
use crate::memory::{load, peek};
use crate::record::draft::Draft;
use crate::scope::Hit;
use crate::settings::has;
use crate::task::{local_pid, local_tid, name_of};
use crate::writer::HitSource;
use crate::{BpfContext, writer};

const MAX_STRING_LEN: u32 = 256;

#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_raw_fields(context: BpfContext) -> u32 {
    record_hit::<false>(context)
}

/// For field mappings that read only members of a task, the first argument. The verifier knows that
/// argument's type here, so a member costs a load rather than a call.
#[unsafe(no_mangle)]
#[unsafe(link_section = "tp_btf/sched_waking")]
extern "C" fn tl_raw_task_fields(context: BpfContext) -> u32 {
    record_hit::<true>(context)
}

#[inline(always)]
fn record_hit<const OF_TASK: bool>(context: BpfContext) -> u32 {
    let (first, tid) = (context_u64::<0>(context), setting!(kernel.task_pid));
    let hit = match setting!(tracepoint.subject) {
        0 => Hit::of_current_task(),
        _ => Hit::about(if OF_TASK { load(first, tid) } else { peek(first, tid) }),
    };
    if let Some(hit) = hit {
        let (event, filter) = (setting!(event.number), setting!(event.filter));
        writer::write(context, hit, event, filter, &RawArguments::<OF_TASK>(context));
    }
    0
}

/// A load past the tracepoint's last argument would fail the attach. A verifier may lose track of
/// constants inside a loop, so these come first.
#[inline(always)]
fn arguments(context: BpfContext) -> [u64; 3] {
    let last = setting!(last_argument);
    [
        context_u64::<0>(context),
        if last >= 1 { context_u64::<8>(context) } else { 0 },
        if last >= 2 { context_u64::<16>(context) } else { 0 },
    ]
}

#[inline(always)]
pub fn last_argument(context: BpfContext) -> u64 {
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

struct RawArguments<const OF_TASK: bool>(BpfContext);

impl<const OF_TASK: bool> HitSource for RawArguments<OF_TASK> {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let len = usize::from(setting!(tracepoint.fixed_end) as u8) - PREFIX;
        let mut fields =
            MappedFields::<OF_TASK> { payload: draft.payload(), len, arguments: arguments(self.0) };
        if OF_TASK {
            // Not a loop, since a load needs an offset that the verifier knows.
            const { assert!(MAX_TASK_FIELD_MAPPINGS == 6) };
            let _ = fields.add(0)
                && fields.add(1)
                && fields.add(2)
                && fields.add(3)
                && fields.add(4)
                && fields.add(5);
        } else {
            (0..MAX_FIELD_MAPPINGS).all(|index| fields.add(index));
        }
        draft.set_payload_len(fields.len);
    }

    #[inline(always)]
    fn elaborate(&self, draft: Draft) {
        if has(feature::NAMES_SUBJECT)
            && let Some(room) = draft.begin_section(section::SUBJECT, 0)
        {
            let task = context_u64::<0>(self.0);
            let uid = peek(peek(task, setting!(kernel.task_cred)), setting!(kernel.cred_uid));
            room.cast::<[u32; 3]>().write([local_tid(task), local_pid(task), uid]);
            draft.advance(size_of::<[u32; 3]>());
            draft.finish_section(state::WHOLE);
        }
    }
}

struct MappedFields<const OF_TASK: bool> {
    payload: MapPtr<u8>,
    len: usize,
    arguments: [u64; 3],
}

impl<const OF_TASK: bool> MappedFields<OF_TASK> {
    /// Writes the field of one mapping, and says whether there is such a mapping.
    #[inline(always)]
    fn add(&mut self, index: usize) -> bool {
        let (kind, size) =
            (setting!(field_mappings[index].kind), setting!(field_mappings[index].size));
        if kind == field_mapping::END {
            return false;
        }
        let field = self.payload.offset(setting!(field_mappings[index].field).into());
        let (task, offset) = (self.arguments[0], setting!(field_mappings[index].offset));
        let argument = pick(self.arguments, setting!(field_mappings[index].argument));
        let member = argument.wrapping_add(offset.into());
        // SAFETY: the payload has room for any field, and for a string after the last.
        unsafe {
            let value = match kind {
                field_mapping::MEMBER if OF_TASK && size == 4 => load::<u32>(task, offset).into(),
                field_mapping::MEMBER if OF_TASK => return copy_name(field, task) != 0,
                field_mapping::STRING if OF_TASK => self.append(|to| copy_name(to, task)),
                field_mapping::MEMBER => {
                    bpf_probe_read_kernel(field.raw(), size.into(), member as _);
                    return true;
                }
                field_mapping::STRING | field_mapping::STRING_POINTER if !OF_TASK => {
                    let from = if kind == field_mapping::STRING { member } else { peek(member, 0) };
                    self.append(|to| {
                        bpf_probe_read_kernel_str(to.raw(), MAX_STRING_LEN, from as _).max(0)
                            as usize
                    })
                }
                field_mapping::JIFFIES if !OF_TASK => bpf_jiffies64(),
                field_mapping::ONE => 1,
                _ => argument,
            };
            match size {
                1 => field.write(value as u8),
                4 => field.cast::<u32>().write(value as u32),
                _ => field.cast::<u64>().write(value),
            }
        }
        true
    }

    /// Has `copy` put a string after the fields, and returns the word that says where it is.
    #[inline(always)]
    fn append(&mut self, copy: impl FnOnce(MapPtr<u8>) -> usize) -> u64 {
        let copied = copy(self.payload.offset(opaque(self.len) % 256));
        let location = copied << 16 | (self.len + PREFIX);
        self.len += copied;
        location as u64
    }
}

/// Returns the name's length with its NUL.
#[inline(always)]
fn copy_name(to: MapPtr<u8>, task: u64) -> usize {
    const ONES: u64 = u64::MAX / 0xff;
    let [first, second] = name_of(task);
    to.cast::<[u64; 2]>().write([first, second]);
    // The lowest set bit of this is the top bit of a word's first zero byte.
    let nuls = |word: u64| word.wrapping_sub(ONES) & !word & (ONES << 7);
    let len =
        |nuls: u64| (((nuls ^ nuls.wrapping_sub(1)) & ONES).wrapping_mul(ONES) >> 56) as usize;
    if nuls(first) != 0 { len(nuls(first)) } else { 8 + len(nuls(second)) }
}
