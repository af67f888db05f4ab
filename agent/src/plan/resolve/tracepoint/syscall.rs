//! System calls, which are served from their registers rather than from their own tracepoints.

use syscalls::Sysno;
use tripline_common::lookup::FileArgument;
use tripline_stream::decode::c_type;
use tripline_stream::decode::format::{Declaration, Format, Shape};
use tripline_stream::model::catalog::{EventKind, Field, Place, TRACEPOINT_PREFIX, Type};

use super::{ResolvedTracepoint, fields, files};

const NUMBER_FIELD: &str = "__syscall_nr";

#[derive(Clone, Debug, PartialEq)]
pub struct Syscall {
    /// The call's number for this architecture's 64-bit tasks.
    pub number: u32,
    /// How many arguments it has, or zero for an exit.
    pub arguments: u8,
    /// The positions of its string arguments. An exit has none.
    pub strings: Vec<u8>,
    /// The arguments that name files. For an exit, they are known only under `--path`.
    pub files: Vec<FileArgument>,
    /// What shows afterwards which file the call used: one of `lookup::proof`.
    pub proof: u8,
    /// Whether the kernel may filter a hit that names no file.
    pub needs_file: bool,
    /// For an exit under `--path`: its entry, if that is not an event.
    pub hidden_entry: Option<Box<Syscall>>,
    /// Whether a new task can begin by returning from it.
    pub starts_tasks: bool,
}

pub fn describe(format: &Format, text: &str) -> ResolvedTracepoint {
    // Newer kernels list copies of strings after the arguments, and give a program none of them.
    let given =
        format.fields.iter().copied().filter(|field| field.shape == Shape::Scalar).collect();
    let format = Format { fields: given, ..*format };
    let mut resolved = super::describe("syscalls", &format, text);

    let entered = format.name.strip_prefix("sys_enter_");
    let call = entered.or(format.name.strip_prefix("sys_exit_")).unwrap_or_default();
    let (Some(number), Some(tracepoint)) = (number(call), resolved.event.kind.tracepoint()) else {
        return resolved;
    };
    let kind = if entered.is_some() { EventKind::SyscallEnter } else { EventKind::SyscallExit };
    resolved.event.kind = kind(tracepoint.clone());

    let arguments: Vec<_> =
        format.fields.iter().filter(|field| field.name != NUMBER_FIELD).collect();
    let is_string = |argument| files::is_path(call, argument) || is_name(call, argument);
    let strings: Vec<u8> = (0..)
        .zip(&arguments)
        .filter(|&(_, argument)| is_string(argument))
        .map(|(at, _)| at)
        .collect();
    resolved.event.fields = (0..)
        .zip(&arguments)
        .map(|(position, argument)| register(call, argument, 8 * position))
        .collect();
    for &position in &strings {
        let field = &mut resolved.event.fields[usize::from(position)];
        (field.place, field.ty) = (Place::Text { index: u16::from(position) }, Type::Text);
    }
    resolved.fixed_len = 8 * arguments.len() as u16;
    resolved.syscall = Some(Syscall {
        number,
        arguments: if entered.is_some() { arguments.len() as u8 } else { 0 },
        strings,
        files: files::of_call(call, &arguments),
        proof: files::proof(call),
        hidden_entry: None,
        needs_file: false,
        // A program that the kernel starts by itself returns from call 0.
        starts_tasks: number == 0 || matches!(call, "clone" | "clone3" | "fork" | "vfork"),
    });
    resolved
}

/// Describes a field at the offset where the kernel's own trace entry has it.
pub fn in_place(tracepoint: &str, declared: &Declaration) -> Option<Field> {
    match declared.shape {
        _ if declared.name == NUMBER_FIELD => None,
        Shape::Scalar => {
            let call = tracepoint.trim_start_matches("sys_enter_");
            Some(register(call, declared, declared.offset.checked_sub(TRACEPOINT_PREFIX as u16)?))
        }
        _ => fields::field(declared, ""),
    }
}

/// The format calls every register 8 bytes and unsigned; only the C type's bytes mean anything.
fn register(call: &str, declared: &Declaration, offset: u16) -> Field {
    let declared_as = c_type::integer(declared.c_type).unwrap_or((8, false));
    let (size, signed) = if is_int_to_callers(call, declared) { (4, true) } else { declared_as };
    let ty = match declared.name {
        "ret" => Type::SyscallResult,
        _ if c_type::is_pointer(declared.c_type) => Type::Pointer,
        _ => Type::Int { signed },
    };
    Field { name: declared.name.into(), place: Place::Fixed { offset, size }, ty }
}

/// The kernel declares these unsigned, but callers pass -1 for "none" or "as it is".
fn is_int_to_callers(call: &str, declared: &Declaration) -> bool {
    let takes_no_id =
        call.contains("chown") || call.starts_with("setre") || call.starts_with("setfs");
    match c_type::unqualified(declared.c_type) {
        declared if c_type::is_pointer(declared) => false,
        "uid_t" | "gid_t" => takes_no_id,
        // Callers of `close_range` write the highest descriptor as `~0U`.
        _ => {
            declared.name.ends_with("fd") && declared.name != "max_fd" || declared.name == "fildes"
        }
    }
}

/// Returns a call's number. Tracefs names a call after the function that implements it.
fn number(call: &str) -> Option<u32> {
    let public = match call {
        "newstat" | "newlstat" | "newfstat" | "newuname" => &call["new".len()..],
        "newfstatat" if cfg!(target_arch = "aarch64") => "fstatat",
        "sendfile64" => "sendfile",
        "umount" => "umount2",
        "fadvise64_64" => "fadvise64",
        "arm64_personality" => "personality",
        // These are newer than the `syscalls` crate, and have one number on every architecture.
        "listns" => return Some(470),
        "fchroot" => return Some(472),
        other => other,
    };
    public.parse::<Sysno>().ok()?.id().try_into().ok()
}

/// Whether an argument is a string other than a path. Buffers are `char *` too, so strings are
/// known by name.
fn is_name(call: &str, argument: &Declaration) -> bool {
    // These take a length, and need no NUL.
    !matches!(call, "sethostname" | "setdomainname")
        && c_type::unqualified(argument.c_type) == "char *"
        && matches!(
            argument.name,
            "name"
                | "uname"
                | "u_name"
                | "name_user"
                | "uargs"
                | "dev_name"
                | "type"
                | "oldname"
                | "_type"
                | "_description"
                | "_callout_info"
                | "_key"
                | "_fs_name"
        )
}
