//! What the kernel's C types are on a 64-bit machine, where a `format` file does not say.

pub fn is_pointer(c_type: &str) -> bool {
    c_type.contains('*')
        || matches!(
            unqualified(c_type),
            "cap_user_header_t"
                | "cap_user_data_t"
                | "fl_owner_t"
                | "initcall_t"
                | "xfs_failaddr_t"
                | "__sighandler_t"
        )
}

/// The size and signedness of an integer type.
pub fn integer(c_type: &str) -> Option<(u16, bool)> {
    let c_type = unqualified(c_type);
    Some(match c_type.trim_start_matches("__") {
        "char" | "unsigned char" | "u8" | "uint8_t" | "bool" => (1, false),
        "signed char" | "s8" | "int8_t" => (1, true),
        "unsigned short" | "u16" | "uint16_t" | "be16" | "le16" | "umode_t" => (2, false),
        "short" | "s16" | "int16_t" => (2, true),
        "unsigned" | "unsigned int" | "uint" | "u32" | "uint32_t" | "be32" | "le32" | "uid_t"
        | "gid_t" | "qid_t" => (4, false),
        "int" | "s32" | "int32_t" | "pid_t" | "clockid_t" | "timer_t" | "mqd_t" | "key_t"
        | "key_serial_t" | "rwf_t" => (4, true),
        "unsigned long" | "unsigned long long" | "u64" | "uint64_t" | "be64" | "le64"
        | "size_t" | "aio_context_t" | "dma_addr_t" | "phys_addr_t" => (8, false),
        "long" | "long long" | "s64" | "int64_t" | "ssize_t" | "off_t" | "loff_t" => (8, true),
        _ if c_type.starts_with("enum ") => (4, false),
        _ if is_pointer(c_type) => (8, false),
        _ => return None,
    })
}

/// The value and the base of an integer constant that has no suffix.
pub fn constant(text: &str) -> Option<(u64, u32)> {
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text[2..], 16),
        [b'0', b'b', ..] => (&text[2..], 2),
        [b'0', ..] => (text, 8),
        _ => (text, 10),
    };
    Some((u64::from_str_radix(digits, radix).ok()?, radix))
}

pub fn unqualified(c_type: &str) -> &str {
    c_type.trim_start_matches("const ")
}
