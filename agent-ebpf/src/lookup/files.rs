//! The files that a system call's arguments name.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use tripline_common::lookup::{AT_EXIT, FileArgument, form, how, outcome, proof, rule};
use tripline_common::settings::{EventSettings, feature};
use tripline_common::shared::WINDOW;

use super::{add_file_at, is_file, look_up};
use crate::asm::opaque;
use crate::record::draft::Draft;
use crate::record::paths;
use crate::record::paths::AT_FDCWD;
use crate::settings::{has, read};
use crate::task::TaskPtr;

const ENOENT: i64 = 2;
const EACCES: i64 = 13;
const ENOTDIR: i64 = 20;
/// `O_CREAT | O_EXCL`, which follows no link in the last place.
pub const CREATE_NEW: u64 = 0o300;
const RESOLVE_IN_ROOT: u64 = 0x10;

/// An argument of the system call whose entry the draft describes.
#[inline(always)]
pub fn argument(draft: Draft, position: u32) -> u64 {
    draft.payload().cast().offset(opaque(position as usize) % 8).read()
}

/// Adds the files of a call that has just been entered. Returns whether its exit should look again.
#[inline(always)]
pub fn add_on_entry(draft: Draft, event: &'static EventSettings) -> bool {
    let proof = read(&event.proof).into();
    let add = |file: &'static FileArgument| add_file(draft.index, read(file).0.into(), proof, 0, 0);
    has(feature::FILE_LOOKUPS) && add(&event.files[0]) | add(&event.files[1]) != 0
}

/// Adds the files again at the call's exit. By then the kernel has cached the names that it needed,
/// and has shown whether they were there.
#[inline(always)]
pub fn add_on_exit(draft: Draft, event: &'static EventSettings, result: u64) {
    if has(feature::FILE_LOOKUPS) {
        add_file_again(
            draft.index,
            read(&event.files[0]).0.into(),
            read(&event.proof).into(),
            result,
        );
        add_file_again(draft.index, read(&event.files[1]).0.into(), 0, result);
    }
}

/// Whether the call is wanted only for files, and has only descriptors of other things.
#[inline(always)]
pub fn has_none(draft: Draft, event: &'static EventSettings) -> bool {
    let may_be = |file: &'static FileArgument| may_be_file(draft.index, read(file).0.into());
    has(feature::FILE_LOOKUPS)
        && read(&event.needs_file) != 0
        && may_be(&event.files[0]) | may_be(&event.files[1]) == 0
}

#[inline(always)]
fn flags(draft: Draft, file: FileArgument) -> u64 {
    match file.flags_position() {
        FileArgument::NO_FLAGS => 0,
        position => argument(draft, position),
    }
}

#[inline(always)]
fn user_word(address: u64) -> Option<u64> {
    let mut word = 0u64;
    // SAFETY: the length is that of `word`.
    let failed = unsafe { bpf_probe_read_user((&raw mut word).cast(), 8, address as _) };
    (failed == 0).then_some(word)
}

/// The descriptor of the `struct iocb` that `pointer` points to, or more than any descriptor.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn descriptor_of_request(pointer: u64) -> u64 {
    /// `aio_fildes` is the upper half of this word.
    const WORD: u64 = 16;
    let word = user_word(pointer).and_then(|iocb| user_word(iocb.wrapping_add(WORD)));
    word.map_or(u64::MAX, |word| word >> 32)
}

/// Adds the file of each run of requests on one descriptor, or that there are too many to tell.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_requests(draft: u32, index: u32, array: u64, count: u64) -> u32 {
    const MAX_REQUESTS: u64 = 256;
    let Some(buffer) = Draft::at(draft).filter(|_| has(feature::FILE_LOOKUPS)) else { return 0 };
    let mut previous = u64::MAX;
    for number in 0..=MAX_REQUESTS {
        if number as i64 >= count as i64 {
            return add_file_at(draft, index, 0, outcome::NO_FILE);
        }
        let descriptor = descriptor_of_request(array.wrapping_add(8 * number));
        // Half of the record is left for the last answer, and for the task's details.
        if descriptor == u64::MAX || buffer.end() > WINDOW / 2 {
            break;
        }
        add_if_new(draft, index, descriptor, previous);
        previous = descriptor;
    }
    add_file_at(draft, index, 0, outcome::UNREADABLE)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_if_new(draft: u32, index: u32, descriptor: u64, previous: u64) -> u32 {
    if !has(feature::FILE_LOOKUPS) || descriptor == previous {
        return 0;
    }
    add_file_at(
        draft,
        index,
        paths::of_descriptor(TaskPtr::current().0, descriptor as i32),
        outcome::FOUND,
    )
}

/// The flags in a `struct open_how`, and what it adds to a lookup's [`how`].
#[inline(always)]
pub fn open_how(address: u64) -> Option<(u64, u32)> {
    const RESOLVE_OFFSET: u64 = 16;
    let (flags, resolve) = (user_word(address)?, user_word(address.wrapping_add(RESOLVE_OFFSET))?);
    Some((flags, if resolve & RESOLVE_IN_ROOT != 0 { how::IN_ROOT } else { 0 }))
}

/// The `struct path` of a descriptor argument, unless the call ignores it.
#[inline(always)]
fn described(draft: Draft, file: FileArgument) -> u64 {
    let descriptor = argument(draft, file.position()) as i32;
    let is_used = file.holds(flags(draft, file));
    if is_used { paths::of_descriptor(TaskPtr::current().0, descriptor) } else { 0 }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn may_be_file(draft: u32, file: u32) -> u32 {
    let Some(draft) = Draft::at(draft).filter(|_| has(feature::FILE_LOOKUPS)) else { return 0 };
    let file = FileArgument(file as u16);
    match file.form() {
        form::DESCRIPTOR => is_file(paths::place(described(draft, file))).into(),
        other => other,
    }
}

#[inline(always)]
fn add_file_again(draft: u32, file: u32, proof: u32, result: u64) -> u32 {
    let argument = FileArgument(file as u16);
    if !has(feature::FILE_LOOKUPS) || argument.form() < form::PATH {
        return 0;
    }
    let (task, result) = (TaskPtr::current().0, result as i64);
    let index = argument.position() | u32::from(AT_EXIT);
    let path = match proof as u8 {
        _ if result < 0 && argument.form() == form::HANDLE => 0,
        _ if result < 0 || proof as u8 == proof::NONE => {
            let failed = if matches!(-result, ENOENT | EACCES | ENOTDIR) { how::FAILED } else { 0 };
            return add_file(draft, file, proof, AT_EXIT.into(), failed);
        }
        proof::DESCRIPTOR => paths::of_descriptor(task, result as i32),
        proof::WORKING_DIRECTORY => paths::of_task(task, setting!(kernel.fs_pwd)),
        _ => paths::of_task(task, setting!(kernel.fs_root)),
    };
    // Another thread may have closed the descriptor already.
    let is_gone = result >= 0 && paths::place(path)[1] == 0;
    add_file_at(draft, index, path, if is_gone { outcome::UNREADABLE } else { outcome::OPENED })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_file(draft: u32, file: u32, proof: u32, at_exit: u32, mut how: u32) -> u32 {
    let Some(draft) = Draft::at(draft).filter(|_| has(feature::FILE_LOOKUPS)) else { return 0 };
    let file = FileArgument(file as u16);
    let (position, index) = (file.position(), file.position() | at_exit);
    let mut flags = flags(draft, file);
    match file.form() {
        form::NONE => return 0,
        form::DESCRIPTOR => {
            return add_file_at(draft.index, index, described(draft, file), outcome::FOUND);
        }
        form::REQUESTS => {
            let count = argument(draft, position.wrapping_sub(1));
            return add_requests(draft.index, index, argument(draft, position), count);
        }
        form::HANDLE => return add_file_at(draft.index, index, 0, outcome::UNREADABLE) | 1,
        form::SOCKET => how |= how::socket(argument(draft, position + 1) as u32),
        form::PATH_HOW => {
            let Some(found) = open_how(flags) else {
                return add_file_at(draft.index, index, 0, outcome::UNREADABLE) | 1;
            };
            (flags, how) = (found.0, how | found.1);
        }
        _ => {}
    }
    if file.rule() != rule::NEVER
        && (proof as u8 != proof::DESCRIPTOR || flags & CREATE_NEW != CREATE_NEW)
    {
        how |= how::following(file.holds(flags));
    }
    let directory = match file.form() {
        form::PATH_AT | form::PATH_HOW => argument(draft, position.wrapping_sub(1)) as u32,
        _ => AT_FDCWD as u32,
    };
    look_up(draft.index, index, directory, argument(draft, position), how)
}
