//! Stays inside `bpf(2)` map calls, during which the kernel runs no perf-attached program there.

use anyhow::{Result, ensure};

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP_ELEM: i32 = 1;
const MAP_TYPE_ARRAY: u32 = 2;
/// Copying it takes much of each call.
const VALUE_LEN: usize = 64 << 10;

pub fn run() -> Result<()> {
    let definition = [MAP_TYPE_ARRAY, 4, VALUE_LEN as u32, 1];
    // SAFETY: the kernel only reads the definition.
    let map =
        unsafe { libc::syscall(libc::SYS_bpf, MAP_CREATE, &definition, size_of_val(&definition)) };
    ensure!(map >= 0, std::io::Error::last_os_error());
    let (key, mut value) = (0u32, vec![0u8; VALUE_LEN]);
    let lookup = [map as u64, &raw const key as u64, value.as_mut_ptr() as u64];
    eprintln!("workload: ready");
    loop {
        // SAFETY: the buffer has room for the map's value.
        unsafe { libc::syscall(libc::SYS_bpf, MAP_LOOKUP_ELEM, &lookup, size_of_val(&lookup)) };
    }
}
