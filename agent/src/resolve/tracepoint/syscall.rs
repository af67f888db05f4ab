//! System calls, which are served from their registers rather than from their own tracepoints.

use syscalls::Sysno;

use super::{Resolved, fields};
use crate::host::tracefs::format::{Declaration, Format, Shape};
use crate::model::c_type;
use crate::model::catalog::{EventKind, Field, Place, TRACEPOINT_PREFIX, Type};
use crate::model::plan::{PathBase, StringArgument, Syscall};

const NUMBER_FIELD: &str = "__syscall_nr";

pub fn describe(format: &Format, text: &str) -> Resolved {
    // Newer kernels list copies of strings after the arguments, and give a program none of them.
    let given = format.fields.iter().copied().filter(|it| it.shape == Shape::Scalar).collect();
    let format = Format { fields: given, ..*format };
    let mut resolved = super::describe("syscalls", &format, text);

    let entered = format.name.strip_prefix("sys_enter_");
    let call = entered.or(format.name.strip_prefix("sys_exit_")).unwrap_or_default();
    let (Some(number), Some(tracepoint)) = (number(call), resolved.event.kind.tracepoint()) else {
        return resolved;
    };
    let kind = if entered.is_some() { EventKind::SyscallEnter } else { EventKind::SyscallExit };
    resolved.event.kind = kind(tracepoint.clone());

    let arguments: Vec<_> = format.fields.iter().filter(|it| it.name != NUMBER_FIELD).collect();
    let strings: Vec<_> =
        (0..arguments.len()).filter_map(|position| string(call, &arguments, position)).collect();
    resolved.event.fields =
        (0..).zip(&arguments).map(|(position, it)| register(it, 8 * position)).collect();
    for string in &strings {
        let field = &mut resolved.event.fields[usize::from(string.position)];
        (field.place, field.ty) = (Place::Text { index: string.position.into() }, Type::Text);
    }
    resolved.fixed_len = 8 * arguments.len() as u16;
    resolved.syscall = Some(Syscall {
        number,
        arguments: if entered.is_some() { arguments.len() as u8 } else { 0 },
        strings,
        // A program that the kernel starts by itself returns from call 0.
        starts_tasks: number == 0 || matches!(call, "clone" | "clone3" | "fork" | "vfork"),
    });
    resolved
}

/// A field where the kernel's own entry has it.
pub fn in_place(declared: &Declaration) -> Option<Field> {
    match declared.shape {
        _ if declared.name == NUMBER_FIELD => None,
        Shape::Scalar => {
            Some(register(declared, declared.offset.checked_sub(TRACEPOINT_PREFIX as u16)?))
        }
        _ => fields::field(declared, ""),
    }
}

/// The format calls every register 8 bytes and unsigned; only the C type's bytes mean anything.
fn register(declared: &Declaration, offset: u16) -> Field {
    let (size, signed) = c_type::integer(declared.c_type).unwrap_or((8, false));
    let ty = match declared.name {
        "ret" => Type::SyscallResult,
        _ if c_type::is_pointer(declared.c_type) => Type::Pointer,
        _ => Type::Int { signed },
    };
    Field { name: declared.name.into(), place: Place::Fixed { offset, size }, ty }
}

/// tracefs names a call after the function that implements it.
fn number(call: &str) -> Option<u32> {
    let public = match call {
        "newstat" | "newlstat" | "newfstat" | "newuname" => &call["new".len()..],
        "newfstatat" if cfg!(target_arch = "aarch64") => "fstatat",
        "sendfile64" => "sendfile",
        "umount" => "umount2",
        "fadvise64_64" => "fadvise64",
        "arm64_personality" => "personality",
        // Newer than the `syscalls` crate; such calls have one number on every architecture.
        "listns" => return Some(470),
        "fchroot" => return Some(472),
        other => other,
    };
    public.parse::<Sysno>().ok()?.id().try_into().ok()
}

/// Buffers are `char *` too, so strings are known by name.
fn string(call: &str, arguments: &[&Declaration], position: usize) -> Option<StringArgument> {
    let argument = arguments[position];
    if c_type::unqualified(argument.c_type) != "char *" {
        return None;
    }
    let is_path = match (call, argument.name) {
        // These take a length, and need no NUL.
        ("sethostname" | "setdomainname", _) => return None,
        // A link's content is stored, not looked up.
        ("symlink" | "symlinkat", "oldname") => false,
        ("acct" | "umount" | "name_to_handle_at", "name") => true,
        (_, "filename" | "pathname" | "path" | "oldname" | "newname" | "from_pathname") => true,
        (_, "to_pathname" | "new_root" | "put_old" | "special" | "specialfile") => true,
        (_, "dir_name" | "library") => true,
        (_, "name" | "uname" | "u_name" | "name_user" | "uargs" | "dev_name" | "type") => false,
        (_, "_type" | "_description" | "_callout_info" | "_key" | "_fs_name") => false,
        _ => return None,
    };
    let base = match position.checked_sub(1) {
        Some(before) if arguments[before].name.ends_with("dfd") || call == "execveat" => {
            PathBase::Descriptor { position: before as u8 }
        }
        _ => PathBase::WorkingDirectory,
    };
    Some(StringArgument { position: position as u8, path: is_path.then_some(base) })
}
