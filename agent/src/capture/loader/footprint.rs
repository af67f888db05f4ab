//! Accounts for the kernel memory of the maps and programs that this process has made.

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use procfs::process::{MMapPath, Process};

use crate::sys::bpf;

static TOTAL: Footprint = Footprint { maps: AtomicU64::new(0), programs: AtomicU64::new(0) };

/// Bytes that are part of the process's total until this is dropped.
#[derive(Default)]
pub struct Footprint {
    maps: AtomicU64,
    programs: AtomicU64,
}

/// The kernel's own figure, from `bpf_map_show_fdinfo` or `bpf_prog_show_fdinfo`.
fn locked_bytes(fd: BorrowedFd) -> u64 {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd()));
    let bytes = |line: &str| line.strip_prefix("memlock:")?.trim().parse().ok();
    info.unwrap_or_default().lines().find_map(bytes).unwrap_or(0)
}

impl Footprint {
    pub fn add_map(&self, map: BorrowedFd) {
        let bytes = locked_bytes(map);
        [self, &TOTAL].iter().for_each(|footprint| _ = footprint.maps.fetch_add(bytes, Relaxed));
    }

    pub fn add_program(&self, program: BorrowedFd) {
        let compiled = bpf::program_info(program).map_or(0, |info| info.jited_prog_len);
        let bytes = locked_bytes(program) + u64::from(compiled);
        [self, &TOTAL]
            .iter()
            .for_each(|footprint| _ = footprint.programs.fetch_add(bytes, Relaxed));
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        TOTAL.maps.fetch_sub(*self.maps.get_mut(), Relaxed);
        TOTAL.programs.fetch_sub(*self.programs.get_mut(), Relaxed);
    }
}

/// The bytes that this process's captures take in the kernel, by kind.
pub fn kernel_memory() -> procfs::ProcResult<[(&'static str, u64); 3]> {
    let is_ring = |path: &MMapPath| match path {
        MMapPath::Path(path) => path.as_os_str() == "anon_inode:[perf_event]",
        _ => false,
    };
    let rings = Process::myself()?.maps()?.into_iter().filter(|mapping| is_ring(&mapping.pathname));
    Ok([
        ("maps", TOTAL.maps.load(Relaxed)),
        ("programs", TOTAL.programs.load(Relaxed)),
        ("rings", rings.map(|ring| ring.address.1 - ring.address.0).sum()),
    ])
}
