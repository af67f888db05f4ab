//! Another process's memory. Reading it here trips no watchpoint.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub struct ProcessMemory(File);

impl ProcessMemory {
    pub fn of(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{}/mem", super::threads::live(pid))).map(Self)
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0
            .read_exact_at(bytes, address)
            .map_err(|_| io::Error::other("nothing is mapped there"))
    }
}
