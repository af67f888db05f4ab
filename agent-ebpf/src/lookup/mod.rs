//! Looks a path up as the kernel's `link_path_walk` does, but only in its cache of names.
//!
//! Older verifiers allow eight nested calls, global ones included, and these come close.

mod answer;
pub mod dcache;
pub mod files;
pub mod links;
mod state;
pub mod uring;

pub use answer::add_answer;
pub use state::PathLookup;
use state::TEXT_END;
pub(crate) use state::word;
use tripline_common::lookup::{PATH_MAX, how, outcome};

use self::dcache::{NameHash, find_child, find_mount};
use self::links::follow_link;
use crate::asm::opaque;
use crate::map_ptr::get;
use crate::memory::peek;
use crate::record::paths;
use crate::record::paths::{AT_FDCWD, MORE};
use crate::task::TaskPtr;

const MAX_STEPS: u32 = 256;
const MAX_STACKED_MOUNTS: u32 = 16;
const MAX_FINAL_SLASHES: u32 = 4;
/// A step has stopped at a link.
const AT_LINK: u32 = MORE - 1;

const TYPE_BITS: u32 = 0o170000;
const DIRECTORY: u32 = 0o040000;
pub const LINK: u32 = 0o120000;
/// `MNT_NS_INTERNAL`: the namespace of the mounts that hold pipes, sockets and the like.
const INTERNAL: u64 = -22i64 as u64;

#[inline(always)]
pub fn file_type(inode: u64) -> u32 {
    peek::<u32>(inode, setting!(lookup.inode_mode)) & TYPE_BITS
}

/// Whether this mount and dentry are of something that has a name.
#[inline(always)]
pub fn is_file([mount, dentry]: [u64; 2]) -> bool {
    dentry != 0 && peek::<u64>(mount, setting!(lookup.mount_ns)) != INTERNAL
}

/// Adds the sections for the `struct path` at `path`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn add_file_at(draft: u32, index: u32, path: u64, outcome: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return 0 };
    lookup.begin(index, 0);
    lookup.move_to(paths::place(path));
    add_answer(draft, outcome)
}

/// Adds the sections for the path at `address`. Returns zero if no other task can change the
/// answer.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn look_up(draft: u32, index: u32, descriptor: u32, address: u64, how: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return 0 };
    lookup.begin(index, how);
    let started = start_lookup(draft, descriptor, address);
    if started != MORE {
        add_answer(draft, started);
        // Only a call's result tells whether an empty path was meant as the working directory.
        let is_open = descriptor as i32 == AT_FDCWD && started == outcome::FOUND;
        return (is_open || started == outcome::UNREADABLE).into();
    }
    let end = (0..MAX_STEPS).map(|_| take_name(draft)).find(|&outcome| outcome != MORE);
    add_answer(draft, end.unwrap_or(outcome::UNFINISHED));
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn start_lookup(draft: u32, descriptor: u32, address: u64) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return outcome::UNREADABLE };
    let (task, how) = (TaskPtr::current().0, word!(lookup.how) as u32);
    let is_in_directory = descriptor as i32 != AT_FDCWD;
    let fetched = match address {
        // To calls such as `utimensat`, a null path means the descriptor's own file.
        0 if is_in_directory => Some(0),
        0 => return outcome::NO_FILE,
        _ if how & how::SOCKET != 0 => lookup.fetch_socket(address, how >> how::LEN_SHIFT),
        _ => lookup.fetch(address, how & how::IN_KERNEL_MEMORY != 0),
    };
    let Some(mut len) = fetched else { return outcome::UNREADABLE };
    if len >= PATH_MAX || len == 0 && how & (how::SOCKET | how::FAILED) != 0 {
        return outcome::NO_FILE;
    }
    lookup.move_to(paths::place(match is_in_directory {
        true => paths::of_descriptor(task, descriptor as i32),
        false => paths::of_task(task, setting!(kernel.fs_pwd)),
    }));
    if len == 0 {
        return outcome::FOUND;
    }
    let how = how | how::HAS_NAMES;
    word!(lookup.how = how.into());
    let root = match how & how::IN_ROOT {
        0 => paths::place(paths::of_task(task, setting!(kernel.fs_root))),
        _ => lookup.place(),
    };
    word!(lookup.root[0] = root[0]);
    word!(lookup.root[1] = root[1]);
    for _ in 0..MAX_FINAL_SLASHES {
        if len == 1 || lookup.spare().offset(opaque(len - 1) % PATH_MAX).read() != b'/' {
            break;
        }
        len -= 1;
        word!(
            lookup.how =
                (how | if how & how::FOLLOW_WITH_SLASH != 0 { how::FOLLOW } else { 0 }).into()
        );
    }
    lookup.prepend(len, TEXT_END as u64);
    if lookup.byte(word!(lookup.next)) == b'/' {
        lookup.move_to(root);
    }
    if is_file(lookup.place()) { MORE } else { outcome::NO_FILE }
}

#[inline(always)]
fn take_name(draft: u32) -> u32 {
    match lookup_step(draft) {
        AT_LINK => follow_link(draft),
        other => other,
    }
}

/// The next name's length in the upper half, and its hash in the lower, as the kernel's
/// `hash_name`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hash_name(draft: u32) -> u64 {
    const ONES: u64 = u64::MAX / 0xff;
    const WORDS: u64 = 256 / 8;
    let Some(lookup) = PathLookup::of(draft) else { return 0 };
    // The lowest set bit of this is the top bit of the first zero byte.
    let zeroes = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7;
    let (mut hash, name) =
        (NameHash::under(word!(lookup.place[1])), lookup.text(word!(lookup.next)));
    for words in 0..WORDS {
        let word: u64 = get(name.offset(8 * words as usize).cast());
        let ends = zeroes(word) | zeroes(word ^ (ONES * u64::from(b'/')));
        if ends != 0 {
            let tail = (ends.wrapping_sub(1) & !ends) >> 7;
            let len = 8 * words + ((tail & ONES).wrapping_mul(ONES) >> 56);
            return len << 32 | hash.finish(word & tail);
        }
        hash.add(word);
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn lookup_step(draft: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return outcome::UNREADABLE };
    let next = word!(lookup.next) + u64::from(lookup.byte(word!(lookup.next)) == b'/');
    word!(lookup.next = next);
    match lookup.byte(next) {
        0 => return outcome::FOUND,
        b'/' => return MORE,
        _ => {}
    }
    let hash_len = hash_name(draft);
    let (len, how) = (hash_len >> 32, word!(lookup.how) as u32);
    if (1..=2).contains(&len) && lookup.byte(next) == b'.' && lookup.byte(next + len - 1) == b'.' {
        if len == 1 || go_up(draft) != 0 {
            word!(lookup.next = next + len);
        }
        return MORE;
    }
    let is_last = lookup.byte(next + len) == 0;
    // A name that is too long has no length here, and stops the kernel too.
    if len == 0 || is_last && how & how::FOLLOW == 0 {
        return outcome::FOUND;
    }
    if setting!(lookup.dentries.address) == 0 {
        return outcome::UNFINISHED;
    }
    let child = find_child(word!(lookup.place[1]), hash_len);
    if child == 0 {
        // Some filesystems, such as tmpfs, do not remember that a name is missing.
        return if how & how::FAILED != 0 { outcome::FOUND } else { outcome::UNFINISHED };
    }
    let kind = file_type(peek(child, setting!(lookup.dentry_inode)));
    if kind == 0 {
        return outcome::FOUND;
    }
    if kind == LINK || !is_last {
        lookup.pass(child);
    }
    if kind == LINK {
        word!(lookup.link = child);
        word!(lookup.link_end = next + len);
        return AT_LINK;
    }
    word!(lookup.place[1] = child);
    word!(lookup.next = next + len);
    enter_mounts(draft);
    if kind == DIRECTORY { MORE } else { outcome::FOUND }
}

/// As the kernel's `follow_dotdot`. Returns zero if it has only left a mount so far.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn go_up(draft: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return 0 };
    let ([mount, dentry], root) = (lookup.place(), lookup.root());
    if mount != root[0] || dentry != root[1] {
        let parent = peek(mount, setting!(kernel.mount_parent));
        if dentry != peek(mount, setting!(kernel.mount_root)) {
            word!(lookup.place[1] = peek(dentry, setting!(kernel.dentry_parent)));
        } else if parent != mount {
            lookup.move_to([parent, peek(mount, setting!(kernel.mount_mountpoint))]);
            return 0;
        }
    }
    enter_mounts(draft);
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn enter_mounts(draft: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return 0 };
    for _ in 0..MAX_STACKED_MOUNTS {
        let mount = find_mount(word!(lookup.place[0]), word!(lookup.place[1]));
        if mount == 0 {
            break;
        }
        lookup.move_to([mount, peek(mount, setting!(kernel.mount_root))]);
    }
    0
}
