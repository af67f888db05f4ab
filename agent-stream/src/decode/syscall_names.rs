//! The names of system calls' flags, which tracefs does not give. The numbers are the kernel's ABI.

type FlagNames = &'static [(u64, &'static str)];

const ACCESS_MODES: FlagNames =
    &[(0, "O_RDONLY"), (1, "O_WRONLY"), (2, "O_RDWR"), (3, "O_ACCMODE")];
const OPEN: FlagNames = &[
    (0o100, "O_CREAT"),
    (0o200, "O_EXCL"),
    (0o400, "O_NOCTTY"),
    (0o1000, "O_TRUNC"),
    (0o2000, "O_APPEND"),
    (0o4000, "O_NONBLOCK"),
    (0o4010000, "O_SYNC"),
    (0o10000, "O_DSYNC"),
    (0o1000000, "O_NOATIME"),
    (0o2000000, "O_CLOEXEC"),
    (0o10000000, "O_PATH"),
    (0o20000000, "O_TMPFILE"),
];
const OPEN_GENERIC: FlagNames = &[
    (0o40000, "O_DIRECT"),
    (0o100000, "O_LARGEFILE"),
    (0o200000, "O_DIRECTORY"),
    (0o400000, "O_NOFOLLOW"),
];
const OPEN_ARM64: FlagNames = &[
    (0o40000, "O_DIRECTORY"),
    (0o100000, "O_NOFOLLOW"),
    (0o200000, "O_DIRECT"),
    (0o400000, "O_LARGEFILE"),
];
const PROTECTION: FlagNames = &[(1, "PROT_READ"), (2, "PROT_WRITE"), (4, "PROT_EXEC")];
const MAPPING: FlagNames = &[
    (3, "MAP_SHARED_VALIDATE"),
    (1, "MAP_SHARED"),
    (2, "MAP_PRIVATE"),
    (0x10, "MAP_FIXED"),
    (0x20, "MAP_ANONYMOUS"),
    (0x100, "MAP_GROWSDOWN"),
    (0x800, "MAP_DENYWRITE"),
    (0x2000, "MAP_LOCKED"),
    (0x4000, "MAP_NORESERVE"),
    (0x8000, "MAP_POPULATE"),
    (0x20000, "MAP_STACK"),
    (0x40000, "MAP_HUGETLB"),
    (0x100000, "MAP_FIXED_NOREPLACE"),
];

/// A `print fmt` that names what it can of a `syscalls` tracepoint's arguments.
pub fn print_fmt(tracepoint: &str, arch: &str) -> String {
    let protection =
        || format!(r#"REC->prot ? {} : "PROT_NONE""#, flags("REC->prot", &[PROTECTION]));
    match tracepoint.strip_prefix("sys_enter_") {
        Some("open" | "openat" | "open_by_handle_at") => {
            let of_arch = if arch == "aarch64" { OPEN_ARM64 } else { OPEN_GENERIC };
            format!(
                r#""%s%s%s", __print_symbolic(REC->flags & 3{}), REC->flags & ~3 ? "|" : "", {}"#,
                table(&[ACCESS_MODES]),
                flags("REC->flags & ~3u", &[OPEN, of_arch]),
            )
        }
        Some("mmap") => {
            format!(r#""%s %s", {}, {}"#, protection(), flags("REC->flags", &[MAPPING]))
        }
        Some("mprotect" | "pkey_mprotect") => format!(r#""%s", {}"#, protection()),
        _ => String::new(),
    }
}

fn flags(value: &str, names: &[FlagNames]) -> String {
    format!(r#"__print_flags({value}, "|"{})"#, table(names))
}

fn table(names: &[FlagNames]) -> String {
    names.concat().iter().map(|(number, name)| format!(r#", {{ {number}, "{name}" }}"#)).collect()
}
