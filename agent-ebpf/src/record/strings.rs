//! Strings in `TEXT` sections.

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel_str, bpf_probe_read_user_str};
use tripline_common::record::{section, state};

use super::draft::Draft;

/// The longest string that is kept whole: `PATH_MAX`.
const MAX_LEN: usize = 4096;

pub const USER: u32 = 0;
pub const KERNEL: u32 = 1;

/// Results of [`add_text`].
pub const UNREADABLE: u32 = 0;
const READ: u32 = 1;

/// The length of a string, from the result of the helper that copied it. That counts the NUL, but
/// in older kernels `strncpy_from_user_nofault` gives 0 for an empty string.
#[inline(always)]
pub fn len_of(copied: i64) -> Option<usize> {
    usize::try_from(copied).ok().map(|len| len.saturating_sub(1))
}

/// Adds the string at `address`, in `space`, as the text with this index.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn add_text(draft: u32, index: u32, address: u64, space: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return UNREADABLE };
    let Some(text) = draft.begin_section(section::TEXT, index as u16) else { return UNREADABLE };
    // Room for the NUL, and for one byte that shows whether there was more.
    let room = MAX_LEN as u32 + 2;
    // SAFETY: the section has that room.
    let copied = unsafe {
        match space {
            USER => bpf_probe_read_user_str(text.raw(), room, address as _),
            _ => bpf_probe_read_kernel_str(text.raw(), room, address as _),
        }
    };
    let Some(len) = len_of(copied) else {
        draft.finish_section(state::UNREADABLE);
        return UNREADABLE;
    };
    draft.advance(len.min(MAX_LEN));
    draft.finish_section(if len > MAX_LEN { state::CUT } else { state::WHOLE });
    READ
}
