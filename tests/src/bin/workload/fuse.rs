//! A FUSE filesystem in a mount namespace of its own, whose one file is `app`.
//!
//! After a line of input it takes requests and answers none. Unlike those of a stopped server, the
//! callers cannot then be killed.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// The opcodes and layouts are those of `linux/fuse.h`.
const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const RELEASE: u32 = 18;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const BATCH_FORGET: u32 = 42;
const HEADER_LEN: usize = 40;
const ROOT: u64 = 1;
const APP: u64 = 2;
const KEEP_CACHE: u32 = 2;

static IS_HUNG: AtomicBool = AtomicBool::new(false);

fn pack(longs: &[u64], words: &[u32]) -> Vec<u8> {
    let longs = longs.iter().flat_map(|it| it.to_ne_bytes());
    longs.chain(words.iter().flat_map(|it| it.to_ne_bytes())).collect()
}

pub fn run(directory: &Path, program: &Path) -> Result<()> {
    let content = fs::read(program)?;
    // SAFETY: this process has one thread, and its descriptors stay shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let mut device = File::options().read(true).write(true).open("/dev/fuse")?;
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    mount("test", directory, "fuse", MountFlags::empty(), &*CString::new(options)?)?;
    std::thread::spawn(|| {
        let _ = super::pause("ready");
        IS_HUNG.store(true, SeqCst);
        eprintln!("workload: hung");
    });
    let attributes = |node| {
        let mode = if node == ROOT { libc::S_IFDIR } else { libc::S_IFREG } | 0o755;
        pack(&[node, content.len() as u64, 0, 0, 0, 0], &[0, 0, 0, mode, 1, 0, 0, 0, 4096, 0])
    };
    let mut request = vec![0; 1 << 20];
    loop {
        let Ok(HEADER_LEN..) = device.read(&mut request) else { continue };
        let long = |at: usize| u64::from_ne_bytes(request[at..at + 8].try_into().unwrap());
        let (opcode, unique, node) = (long(4) as u32, long(8), long(16));
        let answer = match opcode {
            _ if IS_HUNG.load(SeqCst) => continue,
            FORGET | BATCH_FORGET => continue,
            INIT => Ok(pack(&[], &[7, 31, 1 << 17, 0, 0, 1 << 17, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0])),
            LOOKUP if request[HEADER_LEN..].starts_with(b"app\0") => {
                Ok([pack(&[APP, 0, 0, 0, 0], &[]), attributes(APP)].concat())
            }
            LOOKUP => Err(libc::ENOENT),
            GETATTR => Ok([pack(&[0, 0], &[]), attributes(node)].concat()),
            OPEN => Ok(pack(&[0], &[KEEP_CACHE, 0])),
            READ => {
                let (offset, len) = (long(HEADER_LEN + 8), long(HEADER_LEN + 16) as u32);
                Ok(content.iter().skip(offset as usize).take(len as usize).copied().collect())
            }
            FLUSH | RELEASE => Ok(vec![]),
            _ => Err(libc::ENOSYS),
        };
        let (error, body) = answer.map_or_else(|errno| (-errno, vec![]), |body| (0, body));
        let header = pack(&[], &[16 + body.len() as u32, error as u32]);
        // It fails for a request that was interrupted.
        let _ = device.write(&[header, pack(&[unique], &[]), body].concat());
    }
}
