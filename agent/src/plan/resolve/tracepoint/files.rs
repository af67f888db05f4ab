//! Which arguments of a system call name files, and how the kernel looks each one up.

use tripline_common::lookup::{FileArgument, form, proof, rule};
use tripline_stream::decode::c_type;
use tripline_stream::decode::format::Declaration;

/// The calls that act on the file behind a descriptor, under tracefs's names.
const ON_DESCRIPTORS: &str = "cachestat close copy_file_range dup dup2 dup3 fadvise64 fadvise64_64 \
    fallocate fchdir fchmod fchown fchroot fcntl fdatasync fgetxattr finit_module flistxattr flock \
    fremovexattr fsetxattr fstatfs fsync ftruncate getdents getdents64 ioctl kexec_file_load lseek \
    mmap newfstat pread64 preadv preadv2 pwrite64 pwritev pwritev2 quotactl_fd read readahead readv \
    sendfile64 splice sync_file_range syncfs write writev";
/// The calls that act on a directory's entry, whatever that is.
const ON_ENTRIES: &str = "bind mkdir mkdirat mknod mknodat rename renameat renameat2 rmdir symlink \
    symlinkat unlink unlinkat";
/// The calls that act on a link itself.
const ON_LINKS: &str =
    "lchown lgetxattr link llistxattr lremovexattr lsetxattr newlstat readlink readlinkat";

const MOVE_MOUNT_F_SYMLINKS: i32 = 0x01;
const MOVE_MOUNT_T_SYMLINKS: i32 = 0x10;
const FSPICK_SYMLINK_NOFOLLOW: i32 = 0x02;

fn is_among(calls: &str, call: &str) -> bool {
    calls.split(' ').any(|it| it == call)
}

pub fn is_path(call: &str, argument: &Declaration) -> bool {
    c_type::unqualified(argument.c_type) == "char *"
        && match (call, argument.name) {
            // A link's content is stored, not looked up.
            ("symlink" | "symlinkat", "oldname") => false,
            ("acct" | "umount" | "name_to_handle_at", "name") => true,
            (_, "filename" | "pathname" | "path" | "oldname" | "newname" | "from_pathname") => true,
            (_, "to_pathname" | "new_root" | "put_old" | "special" | "specialfile") => true,
            (_, name) => matches!(name, "dir_name" | "library"),
        }
}

fn form_of(call: &str, arguments: &[&Declaration], position: usize) -> Option<u32> {
    let argument = arguments[position];
    let after_directory =
        position.checked_sub(1).is_some_and(|before| arguments[before].name.ends_with("dfd"));
    Some(match (call, argument.name) {
        ("openat2", "filename") => form::PATH_HOW,
        ("execveat", "filename") => form::PATH_AT,
        ("bind", "umyaddr") | ("connect", "uservaddr") => form::SOCKET,
        ("io_submit", "iocbpp") => form::REQUESTS,
        ("open_by_handle_at", "handle") => form::HANDLE,
        _ if is_path(call, argument) && after_directory => form::PATH_AT,
        _ if is_path(call, argument) => form::PATH,
        (_, name) if name.contains("fd") || name == "fildes" => {
            is_among(ON_DESCRIPTORS, call).then_some(form::DESCRIPTOR)?
        }
        _ => return None,
    })
}

/// Returns the rule for when the call follows a final link or uses a descriptor, with its flag.
fn rule_of(call: &str, name: &str) -> (u32, i32) {
    match (call, name) {
        ("link" | "linkat", "newname") => (rule::NEVER, 0),
        _ if is_among(ON_ENTRIES, call) => (rule::NEVER, 0),
        _ if is_among(ON_LINKS, call) => (rule::IF_FLAG, 0),
        ("linkat" | "name_to_handle_at", _) => (rule::IF_FLAG, libc::AT_SYMLINK_FOLLOW),
        ("move_mount", "from_pathname") => (rule::IF_FLAG, MOVE_MOUNT_F_SYMLINKS),
        ("move_mount", _) => (rule::IF_FLAG, MOVE_MOUNT_T_SYMLINKS),
        ("open" | "openat" | "openat2", _) => (rule::UNLESS_FLAG, libc::O_NOFOLLOW),
        ("inotify_add_watch", _) => (rule::UNLESS_FLAG, libc::IN_DONT_FOLLOW as i32),
        ("fanotify_mark", _) => (rule::UNLESS_FLAG, libc::FAN_MARK_DONT_FOLLOW as i32),
        ("umount", _) => (rule::UNLESS_FLAG, libc::UMOUNT_NOFOLLOW),
        ("fspick", _) => (rule::UNLESS_FLAG, FSPICK_SYMLINK_NOFOLLOW),
        ("mmap", _) => (rule::UNLESS_FLAG, libc::MAP_ANONYMOUS),
        _ if is_among(ON_DESCRIPTORS, call) => (rule::ALWAYS, 0),
        ("mount" | "setxattr" | "swapon", _) => (rule::ALWAYS, 0),
        // This is the convention, so it is the best guess for a new call too.
        _ => (rule::UNLESS_FLAG, libc::AT_SYMLINK_NOFOLLOW),
    }
}

pub fn of_call(call: &str, arguments: &[&Declaration]) -> Vec<FileArgument> {
    let position_of = |name| arguments.iter().position(|argument| argument.name == name);
    let flags = ["at_flags", "flags", "flag", "how", "mask"].into_iter().find_map(position_of);
    let file = |position: usize| {
        let form = form_of(call, arguments, position)?;
        let (rule, mask) = rule_of(call, arguments[position].name);
        let flags = flags.filter(|_| mask != 0).map_or(FileArgument::NO_FLAGS, |it| it as u32);
        Some(FileArgument::new(position as u32, form, rule, (flags, mask as u32)))
    };
    (0..arguments.len()).filter_map(file).collect()
}

/// Returns what shows, once the call has returned, which file it really used.
pub fn proof(call: &str) -> u8 {
    match call {
        "open" | "openat" | "openat2" | "creat" | "open_by_handle_at" => proof::DESCRIPTOR,
        "chdir" => proof::WORKING_DIRECTORY,
        "chroot" => proof::ROOT,
        _ => proof::NONE,
    }
}
