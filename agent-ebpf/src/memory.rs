//! Reading kernel structures at offsets from the settings.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;

/// Types for which all zeroes, and any other bits, are a value.
pub trait Plain: Copy {}
impl Plain for u32 {}
impl Plain for u64 {}

/// Reads any address through a helper. A fault gives zero.
#[inline(always)]
pub fn peek<T: Plain>(base: u64, offset: u32) -> T {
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
pub fn load<T: Plain>(base: u64, offset: u32) -> T {
    if setting!(kernel.direct_loads) == 0 {
        return peek(base, offset);
    }
    // SAFETY: the verifier checks the offset against the structure, and a fault gives zero.
    unsafe { ((base + u64::from(offset)) as *const T).read_volatile() }
}

/// A word of a map that others change meanwhile.
#[inline(always)]
pub fn get(word: *const u64) -> u64 {
    // SAFETY: the verifier checks the address.
    unsafe { word.read_volatile() }
}

#[inline(always)]
pub fn set(word: *mut u64, value: u64) {
    // SAFETY: the verifier checks the address.
    unsafe { word.write_volatile(value) }
}

/// The address of a member of a map's value.
macro_rules! member {
    ($value:expr, $($path:tt)+) => {{
        let value = $value;
        #[allow(unused_unsafe)]
        // SAFETY: this only computes an address inside the value.
        let address = unsafe { &raw mut (*value).$($path)+ };
        address
    }};
}
pub(crate) use member;
