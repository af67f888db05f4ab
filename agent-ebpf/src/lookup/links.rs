//! Where a symbolic link leads. A program cannot call `get_link`, so it reads what that would.

use tripline_common::lookup::{MAX_LINKS, PATH_MAX, outcome};

use super::dcache::short_name;
use super::{LINK, PathLookup, add_answer, file_type, word};
use crate::map_ptr::set;
use crate::memory::peek;
use crate::record::paths;
use crate::record::paths::MORE;
use crate::task::{TaskPtr, id_at_level};

/// A record names this many of the links that a lookup passes.
const MAX_LISTED_LINKS: u64 = 8;
const PROC_MAGIC: u64 = 0x9fa0;
const OVERLAY_MAGIC: u64 = 0x794c_7630;
/// The number of decimal digits in `PID_MAX_LIMIT`.
const PID_DIGITS: u32 = 7;

/// Goes on from the link that a lookup has met.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn follow_link(draft: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return outcome::UNREADABLE };
    let links = word!(lookup.links) + 1;
    word!(lookup.links = links);
    if links > MAX_LINKS {
        return outcome::FOUND;
    }
    if links <= MAX_LISTED_LINKS {
        add_answer(draft, outcome::PASSED_LINK);
    }
    let inode = peek(word!(lookup.link), setting!(lookup.dentry_inode));
    let sb = peek(word!(lookup.link), setting!(lookup.dentry_sb));
    let inode = match peek(sb, setting!(lookup.sb_magic)) {
        PROC_MAGIC => return follow_proc_link(draft, inode, sb),
        OVERLAY_MAGIC => real_link(inode),
        _ => inode,
    };
    follow_content(draft, peek(inode, setting!(lookup.inode_link)))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn follow_content(draft: u32, content: u64) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return outcome::UNREADABLE };
    let Some(len) = lookup.fetch(content, true) else { return outcome::UNREAD_LINK };
    if len >= PATH_MAX || len as u64 > word!(lookup.link_end) {
        return outcome::UNFINISHED;
    }
    lookup.prepend(len, word!(lookup.link_end));
    if lookup.byte(word!(lookup.next)) == b'/' {
        lookup.move_to(lookup.root());
    }
    MORE
}

/// The inode under one of overlayfs, or zero. A module's types are not among the kernel's, so this
/// tries what has followed `vfs_inode` in `struct ovl_inode`, and checks what it finds.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn real_link(inode: u64) -> u64 {
    if setting!(lookup.inode_len) == 0 {
        return 0;
    }
    let after = |words: u32| peek::<u64>(inode, setting!(lookup.inode_len) + 8 * words);
    let of_dentry = |dentry| peek::<u64>(dentry, setting!(lookup.dentry_inode));
    let len = |inode| peek::<u64>(inode, setting!(lookup.inode_size));
    let checked = |real| (file_type(real) == LINK && len(real) == len(inode)).then_some(real);
    // `__upperdentry`, then the first dentry of `oe` (Linux 6.5), `lowerpath` (5.19) or `lower`.
    (checked(of_dentry(after(0))))
        .or_else(|| checked(of_dentry(peek(after(1), 16))))
        .or_else(|| checked(of_dentry(after(2))))
        .or_else(|| checked(after(1)))
        .unwrap_or(0)
}

const CWD: u64 = u64::from_le_bytes(*b"cwd\0\0\0\0\0");
const ROOT: u64 = u64::from_le_bytes(*b"root\0\0\0\0");
const EXE: u64 = u64::from_le_bytes(*b"exe\0\0\0\0\0");
const FD: u64 = u64::from_le_bytes(*b"fd\0\0\0\0\0\0");
const NS: u64 = u64::from_le_bytes(*b"ns\0\0\0\0\0\0");
const SELF: u64 = u64::from_le_bytes(*b"self\0\0\0\0");
const THREAD_SELF: u64 = u64::from_le_bytes(*b"thread-\0");

/// Follows a link in procfs. Those of a task lead straight to a file, as in the kernel's
/// `proc_pid_get_link`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn follow_proc_link(draft: u32, inode: u64, sb: u64) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return outcome::UNREADABLE };
    let inode = inode.wrapping_sub(setting!(lookup.proc_inode_vfs).into());
    let (name, pid) =
        (short_name(word!(lookup.link)), peek(inode, setting!(lookup.proc_inode_pid)));
    if pid == 0 {
        return match peek(inode, setting!(lookup.proc_inode_pde)) {
            0 if name == SELF || name == THREAD_SELF => follow_self(draft, sb, name),
            entry => follow_content(draft, peek(entry, setting!(lookup.proc_entry_data))),
        };
    }
    let links: u64 = peek(pid, setting!(lookup.pid_tasks));
    let task = links.wrapping_sub(setting!(lookup.task_pid_links).into());
    let path = match (short_name(word!(lookup.place[1])), name) {
        (NS, _) => return outcome::NO_FILE,
        (FD, _) => {
            paths::of_descriptor(task, peek::<u32>(inode, setting!(lookup.proc_inode_fd)) as i32)
        }
        (_, CWD) => paths::of_task(task, setting!(kernel.fs_pwd)),
        (_, ROOT) => paths::of_task(task, setting!(kernel.fs_root)),
        (_, EXE) => paths::of_executable(task),
        _ => return outcome::UNFINISHED,
    };
    lookup.move_to(paths::place(path));
    word!(lookup.next = word!(lookup.link_end));
    if word!(lookup.place[1]) == 0 { outcome::NO_FILE } else { MORE }
}

/// As the kernel's `proc_self_get_link` and `proc_thread_self_get_link`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn follow_self(draft: u32, sb: u64, name: u64) -> u32 {
    const BETWEEN: &[u8; 6] = b"/task/";
    let Some(lookup) = PathLookup::of(draft) else { return outcome::UNREADABLE };
    if word!(lookup.link_end) < u64::from(2 * PID_DIGITS) + BETWEEN.len() as u64 {
        return outcome::UNFINISHED;
    }
    let info = peek(sb, setting!(lookup.sb_fs_info));
    let namespace = peek(info, setting!(lookup.proc_info_pid_ns));
    let level = peek(namespace, setting!(lookup.pid_namespace_level));
    let id_of = |task| {
        let (id, found) = id_at_level(peek(task, setting!(kernel.task_thread_pid)), level);
        if found == namespace { id } else { 0 }
    };
    let task = TaskPtr::current().0;
    word!(lookup.next = word!(lookup.link_end));
    if name == THREAD_SELF {
        prepend_number(draft, id_of(task));
        BETWEEN.iter().rev().for_each(|&byte| prepend_byte(lookup, byte));
    }
    prepend_number(draft, id_of(peek(task, setting!(kernel.task_group_leader))));
    MORE
}

#[inline(always)]
fn prepend_byte(lookup: PathLookup, byte: u8) {
    let next = word!(lookup.next).wrapping_sub(1);
    word!(lookup.next = next);
    set(lookup.text(next), byte);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn prepend_number(draft: u32, mut number: u32) -> u32 {
    let Some(lookup) = PathLookup::of(draft) else { return 0 };
    for _ in 0..PID_DIGITS {
        prepend_byte(lookup, b'0' + (number % 10) as u8);
        number /= 10;
        if number == 0 {
            break;
        }
    }
    0
}
