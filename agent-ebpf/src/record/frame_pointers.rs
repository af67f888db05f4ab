//! Follows a 64-bit x86 program's frame pointers.
//!
//! The kernel's walk reads word by word, and in most programs ends on a page fault at a small
//! number that the C library left in `rbp`. This one reads blocks, and stops before that.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use tripline_common::record::{MAX_FRAMES, section, state};
use tripline_common::shared::EXCERPT_LEN;

use super::draft::Draft;
use super::paths::move_to;
use crate::map_ptr::{get, member, set};

/// Nothing is mapped below the default `vm.mmap_min_addr`.
const LOWEST_STACK: u64 = 64 << 10;
/// Stands for no block, since none can start at this address.
const NO_BLOCK: u64 = 1;

#[inline(always)]
pub fn add(draft: Draft, ip: u64, frame: u64) {
    if draft.begin_section(section::USER_STACK, 0).is_some() {
        push(draft, ip);
        move_to(draft, [frame, NO_BLOCK]);
        (1..MAX_FRAMES).all(|_| add_caller(draft.index) != 0);
        draft.finish_section(state::WHOLE);
    }
}

/// Adds the next frame's return address. Returns zero at the stack's end.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_caller(draft: u32) -> u32 {
    let step = |draft: Draft| {
        let frame = get(member!(draft.buffer, walk[0]));
        if frame < LOWEST_STACK || !frame.is_multiple_of(8) {
            return None;
        }
        set(member!(draft.buffer, walk[0]), word(draft, frame)?);
        push(draft, word(draft, frame + 8)?)
    };
    Draft::at(draft).and_then(step).is_some().into()
}

#[inline(always)]
fn push(draft: Draft, address: u64) -> Option<()> {
    set(draft.room()?.cast(), address);
    draft.advance(size_of::<u64>());
    Some(())
}

/// A block lies within one page, so it can be read whenever the word can.
#[inline(always)]
fn word(draft: Draft, address: u64) -> Option<u64> {
    let (copy, held) = (member!(draft.buffer, excerpt), member!(draft.buffer, walk[1]));
    let block = address & !(EXCERPT_LEN as u64 - 1);
    if get(held) != block {
        // SAFETY: the copy has that length.
        if unsafe { bpf_probe_read_user(copy.raw(), EXCERPT_LEN as u32, block as _) } != 0 {
            return None;
        }
        set(held, block);
    }
    Some(draft.excerpt_word(address as usize))
}
