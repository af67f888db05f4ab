//! Asks the verifier what it knows, with programs that it must reject and so never compiles.

use std::mem::zeroed;

use aya_obj::generated::{
    BPF_F_SLEEPABLE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_func_id, bpf_prog_type,
};
use rustix::io::Errno;

const CALL: u64 = 0x85;
/// `r0 = r2`. Nothing has set that register, which the verifier answers with EACCES.
const READ_UNSET: u64 = 0x20bf;
const EXIT: u64 = 0x95;

/// Whether a tracing program may call a helper.
pub fn has_helper(helper: bpf_func_id) -> Result<bool, Errno> {
    gets_past(&[CALL | (helper as u64) << 32, READ_UNSET, EXIT], None)
}

/// Whether a program may sleep on the typed raw tracepoint whose type has this id.
pub fn may_sleep_on(type_id: u32) -> Result<bool, Errno> {
    gets_past(&[READ_UNSET, EXIT], Some(type_id))
}

/// What the kernel does not know is EINVAL, and comes before any register is checked.
fn gets_past(instructions: &[u64], sleeps_on: Option<u32>) -> Result<bool, Errno> {
    // SAFETY: the attribute is plain integers, and the kernel only reads the instructions and the
    // licence, which outlive the call. It returns no descriptor for such a program.
    unsafe {
        let mut attr: bpf_attr = zeroed();
        let load = &mut attr.__bindgen_anon_3;
        load.prog_type = bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT as u32;
        (load.insns, load.insn_cnt) = (instructions.as_ptr() as u64, instructions.len() as u32);
        load.license = c"GPL".as_ptr() as u64;
        if let Some(id) = sleeps_on {
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_TRACING as u32;
            load.expected_attach_type = bpf_attach_type::BPF_TRACE_RAW_TP as u32;
            (load.attach_btf_id, load.prog_flags) = (id, BPF_F_SLEEPABLE);
        }
        let command = bpf_cmd::BPF_PROG_LOAD as u32;
        libc::syscall(libc::SYS_bpf, command, &raw mut attr, size_of::<bpf_attr>());
    }
    match Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO) {
        Errno::ACCESS => Ok(true),
        Errno::INVAL => Ok(false),
        other => Err(other),
    }
}
