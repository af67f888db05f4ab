//! Calls whose arguments or callers are awkward to trace.

use std::ffi::{CString, c_char};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use anyhow::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use tripline_tests::lseek::FIRST_FD;

#[derive(clap::Subcommand)]
pub enum Oddity {
    /// Open, with the modes 1 to 6: a plain path, one in a page that is not yet mapped in, a bad
    /// pointer, 4095 bytes, 5000 bytes, and bytes that are not UTF-8
    Strings,
    /// Execute /bin/true by a path in a page that is not yet mapped in
    ColdExec,
    /// Seek to 0, take a name full of control characters, and seek to 1
    Rename,
    /// Make system call 8 through the 32-bit gate, where it is not lseek, and then seek to 7
    Compat,
    /// For each line "FD OFFSET PATH" of a file, call fchmodat(FD, PATH, OFFSET)
    Calls { file: String },
    /// From a second thread, execute a command
    ThreadExec { command: Vec<String> },
}

fn seek(offset: i64) {
    // SAFETY: the call takes no pointer, and the descriptor is not open.
    unsafe { libc::lseek(FIRST_FD, offset, libc::SEEK_SET) };
}

fn open(path: *const c_char, mode: u32) {
    // SAFETY: the kernel checks the pointer.
    unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path, libc::O_RDONLY, mode) };
}

/// A string that is in the address space, but not in the page tables.
fn cold(text: &str) -> Result<*const c_char> {
    let mut file: File = tempfile::tempfile()?;
    file.write_all(text.as_bytes())?;
    // SAFETY: the kernel chooses the address.
    let page =
        unsafe { mmap(std::ptr::null_mut(), 4096, ProtFlags::READ, MapFlags::PRIVATE, &file, 0) };
    Ok(page?.cast())
}

pub fn run(oddity: Oddity) -> Result<()> {
    match oddity {
        Oddity::Strings => {
            let long = |len| CString::new("/x".repeat(2500)[..len].to_owned());
            open(CString::new("/missing/plain")?.as_ptr(), 1);
            open(cold("/missing/cold")?, 2);
            open(8 as _, 3);
            open(long(4095)?.as_ptr(), 4);
            open(long(5000)?.as_ptr(), 5);
            open(CString::new(b"/missing/\xff\x1b\n")?.as_ptr(), 6);
        }
        Oddity::ColdExec => {
            let arguments = [c"true".as_ptr(), std::ptr::null()];
            // SAFETY: the list ends with a null pointer.
            unsafe { libc::execv(cold("/bin/true")?, arguments.as_ptr()) };
        }
        Oddity::Rename => {
            seek(0);
            rustix::thread::set_name(c"\x1b[2J\n\"\\\xff\xc2")?;
            seek(1);
        }
        Oddity::Compat => {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: this is `creat` of a null path, and `rbx` is put back.
            unsafe {
                std::arch::asm!("push rbx", "xor ebx, ebx", "int 0x80", "pop rbx", inout("eax") 8 => _, clobber_abi("C"));
            }
            seek(7);
        }
        Oddity::Calls { file } => {
            for line in fs::read_to_string(file)?.lines() {
                if let [fd, number, path] = line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                    let (fd, number): (i32, u32) = (fd.parse()?, number.parse()?);
                    // SAFETY: the path outlives the call, which fails on the closed descriptor.
                    unsafe {
                        libc::syscall(libc::SYS_fchmodat, fd, CString::new(path)?.as_ptr(), number)
                    };
                }
            }
        }
        Oddity::ThreadExec { command } => {
            let failed =
                thread::spawn(move || Command::new(&command[0]).args(&command[1..]).exec());
            anyhow::bail!("{:?}", failed.join());
        }
    }
    Ok(())
}
