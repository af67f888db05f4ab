//! Reading kernel structures at offsets from the settings.

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_user};
use tripline_common::FromBytes;

/// Reads any address through a helper. A fault gives zero.
#[inline(always)]
pub fn peek<T: FromBytes>(base: u64, offset: u32) -> T {
    let mut value = core::mem::MaybeUninit::<T>::uninit();
    let address = base.wrapping_add(offset.into());
    // SAFETY: the helper fills `value`, with zeroes if it fails.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

/// Reads through a pointer whose type the verifier knows, which costs no call on most kernels.
#[inline(always)]
pub fn load<T: FromBytes>(base: u64, offset: u32) -> T {
    if setting!(kernel.direct_loads) == 0 {
        return peek(base, offset);
    }
    // SAFETY: the verifier checks the offset against the structure, and a fault gives zero.
    unsafe { ((base + u64::from(offset)) as *const T).read_volatile() }
}

/// Copies from kernel or user memory, as the address's top bit says. Returns whether it could.
///
/// # Safety
/// `to` must be valid for writing `len` arbitrary bytes.
#[inline(always)]
pub unsafe fn copy_from(to: *mut u8, address: u64, len: u32) -> bool {
    // SAFETY: by the caller's promise.
    let result = unsafe {
        match (address as i64) < 0 {
            true => bpf_probe_read_kernel(to.cast(), len, address as _),
            false => bpf_probe_read_user(to.cast(), len, address as _),
        }
    };
    result == 0
}
