//! What a record says about a lookup.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use tripline_common::lookup::{LookupAnswer, PATH_MAX, how, note, outcome};
use tripline_common::record::{section, state};

use super::is_file;
use super::state::{PathLookup, TEXT_END, word};
use crate::asm::opaque;
use crate::map_ptr::{member, set};
use crate::memory::peek;
use crate::record::draft::Draft;
use crate::record::paths;
use crate::task::TaskPtr;

/// Adds the sections that say how far a lookup has come.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn add_answer(draft: u32, outcome: u32) -> u32 {
    let Some((lookup, draft)) = PathLookup::of(draft).zip(Draft::at(draft)) else { return 0 };
    let index = word!(lookup.index) as u16;
    let Some(room) = draft.begin_section(section::LOOKUP, index) else { return 0 };
    let answer = room.cast::<LookupAnswer>();
    let is_nowhere = outcome < outcome::NO_FILE && !is_file(lookup.place());
    let outcome = if is_nowhere { outcome::NO_FILE } else { outcome };
    let rest = TEXT_END.wrapping_sub(word!(lookup.next) as usize);
    let len = opaque(rest).min(PATH_MAX);
    let sb = peek(word!(lookup.place[1]), setting!(lookup.dentry_sb));
    set(member!(answer, route), word!(lookup.route));
    set(member!(answer, dentry), word!(lookup.place[1]));
    member!(answer, device).write(peek(sb, setting!(lookup.sb_dev)));
    member!(answer, outcome).write(outcome as u16);
    member!(answer, notes).write(lookup_notes(draft.index) as u16);
    let text = lookup.text(word!(lookup.next));
    // SAFETY: the section has room for a path after the answer.
    unsafe { bpf_probe_read_kernel(answer.offset(1).raw(), len as u32, text.raw()) };
    draft.advance(size_of::<LookupAnswer>() + len);
    draft.finish_section(if len < rest { state::CUT } else { state::WHOLE });
    if outcome < outcome::NO_FILE {
        paths::add_names_in_filesystem(draft, index, word!(lookup.place[1]));
        paths::add_path(draft, section::DIRECTORY, index, lookup.place());
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn lookup_notes(draft: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return 0 };
    let proxy = peek(TaskPtr::current().0, setting!(lookup.task_nsproxy));
    let own: u64 = peek(proxy, setting!(lookup.nsproxy_mnt_ns));
    let is_foreign = own != peek(word!(lookup.place[0]), setting!(lookup.mount_ns));
    let has_agent_root = word!(lookup.root[0]) == setting!(lookup.agent_root[0])
        && word!(lookup.root[1]) == setting!(lookup.agent_root[1]);
    let notes = u16::from(is_foreign) * note::FOREIGN
        + u16::from(word!(lookup.links) != 0) * note::PASSED_LINKS
        + u16::from(has_agent_root) * note::AGENT_ROOT
        + u16::from(word!(lookup.how) as u32 & how::FOLLOW != 0) * note::FOLLOWS
        + u16::from(word!(lookup.how) as u32 & how::HAS_NAMES == 0) * note::EMPTY;
    notes.into()
}
