//! The files that an io_uring request names. It is read from the submission queue, whose entries
//! are the same in every kernel, at the tracepoint that follows the kernel's own reading.

use tripline_common::lookup::{how, outcome};

use super::files::{CREATE_NEW, open_how};
use super::{add_file_at, look_up};
use crate::asm::opaque;
use crate::map_ptr::get;
use crate::memory::peek;
use crate::record::draft::Draft;
use crate::record::paths::AT_FDCWD;
use crate::record::strings::add_text;
use crate::record::{paths, strings};
use crate::task::TaskPtr;

/// Offsets in `struct io_uring_sqe`.
mod sqe {
    pub const LEN: u32 = 64;
    pub const FD: u32 = 4;
    pub const ADDR2: u32 = 8;
    pub const ADDR: u32 = 16;
    /// The `len` field, which holds the second directory of a rename or a link.
    pub const NEW_DFD: u32 = 24;
    pub const OP_FLAGS: u32 = 28;
    pub const USER_DATA: u32 = 32;
    /// This field is also `splice_fd_in`.
    pub const FILE_INDEX: u32 = 44;
    pub const ADDR3: u32 = 48;
}

/// From `enum io_uring_op`.
mod op {
    pub const CONNECT: u8 = 16;
    pub const OPENAT: u8 = 18;
    pub const CLOSE: u8 = 19;
    pub const STATX: u8 = 21;
    pub const OPENAT2: u8 = 28;
    pub const SPLICE: u8 = 30;
    pub const RENAMEAT: u8 = 35;
    pub const UNLINKAT: u8 = 36;
    pub const MKDIRAT: u8 = 37;
    pub const SYMLINKAT: u8 = 38;
    pub const LINKAT: u8 = 39;
    pub const SETXATTR: u8 = 42;
    pub const GETXATTR: u8 = 44;
    pub const BIND: u8 = 56;
    /// A bit for each of the reads, writes and syncs, and for `fallocate`, `fadvise`, `fsetxattr`,
    /// `fgetxattr`, a driver's command and `ftruncate`.
    pub const ON_DESCRIPTORS: u64 = 0b11111 << 1
        | 1 << 8
        | 1 << 17
        | 0b111 << 22
        | 1 << 41
        | 1 << 43
        | 1 << 46
        | 1 << 49
        | 1 << 55
        | 0b11 << 60;
}

const SETUP_SQE128: u32 = 1 << 10;
/// `IOSQE_FIXED_FILE`, in the byte after the opcode.
const FIXED_FILE: u32 = 1 << 8;
const SPLICE_FIXED_INPUT: u64 = 1 << 31;
const AT_SYMLINK_NOFOLLOW: u64 = 0x100;
const AT_SYMLINK_FOLLOW: u64 = 0x400;

#[inline(always)]
pub fn add(draft: Draft) {
    if setting!(lookup.uring.is_traced) != 0 {
        add_request(draft.index);
    }
}

#[inline(always)]
fn of_payload(draft: Draft, offset: u32) -> u64 {
    get(draft.payload().offset(opaque(offset as usize) % 64).cast())
}

/// The entry that the kernel's `io_get_sqe` has just taken.
#[inline(always)]
fn last_entry(ring: u64) -> u64 {
    let entries = peek::<u32>(ring, setting!(lookup.uring.ring_sq_entries));
    let head = peek::<u32>(ring, setting!(lookup.uring.ring_cached_sq_head));
    let slot = head.wrapping_sub(1) & entries.wrapping_sub(1);
    let index = match peek(ring, setting!(lookup.uring.ring_sq_array)) {
        0 => slot,
        array => peek(array, 4 * slot),
    };
    let is_wide = peek::<u32>(ring, setting!(lookup.uring.ring_flags)) & SETUP_SQE128 != 0;
    let offset = (u64::from(index) * u64::from(sqe::LEN)) << u32::from(is_wide);
    peek::<u64>(ring, setting!(lookup.uring.ring_sq_sqes)).wrapping_add(offset)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_request(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft).filter(|_| setting!(lookup.uring.is_traced) != 0) else {
        return 0;
    };
    let ring = of_payload(draft, setting!(lookup.uring.ring).into());
    let opcode = of_payload(draft, setting!(lookup.uring.opcode).into()) as u8;
    let (entry, user_data) =
        (last_entry(ring), of_payload(draft, setting!(lookup.uring.user_data)));
    let (start, draft) = (peek::<u32>(entry, 0), draft.index);
    if start as u8 != opcode || peek::<u64>(entry, sqe::USER_DATA) != user_data {
        return add_file_at(draft, 0, 0, outcome::UNREADABLE);
    }
    let (descriptor, second) = (peek(entry, sqe::FD), peek::<u32>(entry, sqe::FILE_INDEX));
    let fixed = if start & FIXED_FILE != 0 { ring } else { 0 };
    let flags = peek::<u32>(entry, sqe::OP_FLAGS).into();
    match opcode {
        op::CLOSE if second != 0 => add_descriptor(draft, 0, second - 1, ring),
        op::SPLICE => {
            add_descriptor(
                draft,
                0,
                second,
                if flags & SPLICE_FIXED_INPUT != 0 { ring } else { 0 },
            );
            add_descriptor(draft, 1, descriptor, fixed)
        }
        op::CONNECT | op::BIND => {
            let follow = if opcode == op::CONNECT { how::FOLLOW } else { 0 };
            let how = how::socket(peek(entry, sqe::ADDR2)) | follow;
            look_up(draft, 0, AT_FDCWD as u32, peek(entry, sqe::ADDR), how)
        }
        op::CLOSE => add_descriptor(draft, 0, descriptor, 0),
        ..64 if op::ON_DESCRIPTORS >> opcode & 1 != 0 => {
            add_descriptor(draft, 0, descriptor, fixed)
        }
        _ => add_paths(draft, entry, opcode.into(), flags),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_paths(draft: u32, entry: u64, opcode: u32, mut flags: u64) -> u32 {
    if setting!(lookup.uring.is_traced) == 0 {
        return 0;
    }
    let (mut directory, mut path, mut how) = (peek(entry, sqe::FD), sqe::ADDR, 0);
    match opcode as u8 {
        op::OPENAT | op::OPENAT2 => {
            if opcode as u8 == op::OPENAT2 {
                let Some(found) = open_how(peek(entry, sqe::ADDR2)) else {
                    return add_file_at(draft, 0, 0, outcome::UNREADABLE);
                };
                (flags, how) = found;
            }
            if flags & CREATE_NEW != CREATE_NEW {
                how |= how::following(flags & u64::from(setting!(lookup.uring.no_follow)) == 0);
            }
        }
        op::STATX => how = how::following(flags & AT_SYMLINK_NOFOLLOW == 0),
        op::LINKAT => how = how::following(flags & AT_SYMLINK_FOLLOW != 0),
        op::SYMLINKAT => path = sqe::ADDR2,
        op::SETXATTR | op::GETXATTR => {
            (directory, path, how) = (AT_FDCWD as u32, sqe::ADDR3, how::FOLLOW);
        }
        op::RENAMEAT | op::UNLINKAT | op::MKDIRAT => {}
        _ => return 0,
    }
    add_named(draft, 0, directory, peek(entry, path), how);
    if matches!(opcode as u8, op::RENAMEAT | op::LINKAT) {
        add_named(draft, 1, peek(entry, sqe::NEW_DFD), peek(entry, sqe::ADDR2), 0);
    }
    0
}

#[inline(always)]
fn add_named(draft: u32, index: u32, directory: u32, path: u64, how: u32) {
    add_text(draft, index, path, strings::USER);
    look_up(draft, index, directory, path, how);
}

/// With a `ring`, the descriptor is an index into the files that are registered with it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_descriptor(draft: u32, index: u32, descriptor: u32, ring: u64) -> u32 {
    const FLAG_BITS: u64 = 7;
    if setting!(lookup.uring.is_traced) == 0 {
        return 0;
    }
    if ring == 0 {
        let path = paths::of_descriptor(TaskPtr::current().0, descriptor as i32);
        return add_file_at(draft, index, path, outcome::FOUND);
    }
    if setting!(lookup.uring.ring_files) == 0 {
        return add_file_at(draft, index, 0, outcome::UNREADABLE);
    }
    let mut file = 0;
    if descriptor < peek(ring, setting!(lookup.uring.ring_file_count)) {
        file = peek(peek(ring, setting!(lookup.uring.ring_files)), descriptor.wrapping_mul(8));
    }
    if setting!(lookup.uring.node_file) != 0 {
        file = peek(file, setting!(lookup.uring.node_file));
    }
    let path = (file & !FLAG_BITS).wrapping_add(setting!(kernel.file_path).into());
    add_file_at(draft, index, path, outcome::FOUND)
}
