//! Stops a launched command at its entry point: its libraries are loaded, and none of its own
//! code has run.
//!
//! The stop is a trap instruction, since a debug register would stay taken after the detach.

use std::ffi::{c_int, c_uint};
use std::fs::{self, File};
use std::io;
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

#[cfg(target_arch = "x86_64")]
const TRAP: [u8; 1] = [0xcc];
#[cfg(target_arch = "aarch64")]
const TRAP: [u8; 4] = 0xd420_0000_u32.to_le_bytes();

/// A process under `ptrace`. Dropping it lets the process go on untraced.
pub struct Tracee {
    pid: u32,
    /// The entry point, and the bytes that the trap there replaced.
    planted: Option<(u64, [u8; TRAP.len()])>,
    /// Only the thread that attached may make requests.
    _thread: PhantomData<*const ()>,
}

impl Tracee {
    /// Attaches to a child that has yet to call `execve`. If the agent dies, so does the child,
    /// none of whose own code has run.
    pub fn seize(pid: u32) -> io::Result<Self> {
        let options = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_EXITKILL;
        request(libc::PTRACE_SEIZE, pid, options)?;
        Ok(Self { pid, planted: None, _thread: PhantomData })
    }

    /// Lets it go as far as the end of its `execve`. Returns false if it ended on the way.
    pub fn run_to_exec(&mut self) -> io::Result<bool> {
        while let Some(status) = next_stop(self.pid)? {
            match status >> 8 {
                libc::PTRACE_EVENT_EXEC => return Ok(true),
                0 => request(libc::PTRACE_CONT, self.pid, status)?,
                _ => request(libc::PTRACE_CONT, self.pid, 0)?,
            }
        }
        Ok(false)
    }

    /// Returns false if it ended on the way. Its exit status is left for its parent to collect.
    pub fn run_to_entry(&mut self) -> io::Result<bool> {
        while let Some(status) = next_stop(self.pid)? {
            let mut signal = 0;
            match (status >> 8, self.planted) {
                (libc::PTRACE_EVENT_EXEC, _) => self.plant()?,
                // A library's constructor forked, and the copy must not meet the trap.
                (libc::PTRACE_EVENT_FORK, _) => {
                    let copy = Self { pid: event_message(self.pid)? as u32, ..*self };
                    next_stop(copy.pid)?;
                }
                (0, Some((entry, _))) if status == libc::SIGTRAP && rewind(self.pid, entry)? => {
                    return self.uproot().map(|()| true);
                }
                (0, _) => signal = status,
                _ => {}
            }
            request(libc::PTRACE_CONT, self.pid, signal)?;
        }
        Ok(false)
    }

    fn plant(&mut self) -> io::Result<()> {
        self.planted = None;
        let vector = fs::read(format!("/proc/{}/auxv", self.pid))?;
        let mut pairs = vector.as_chunks::<8>().0.chunks_exact(2);
        let entry = pairs.find(|pair| u64::from_ne_bytes(pair[0]) == libc::AT_ENTRY);
        let entry = entry.ok_or_else(|| io::Error::other("it is not a 64-bit program"))?[1];
        let (entry, mut original) = (u64::from_ne_bytes(entry), TRAP);
        let memory = self.memory()?;
        memory.read_exact_at(&mut original, entry)?;
        self.planted = Some((entry, original));
        memory.write_all_at(&TRAP, entry)
    }

    fn uproot(&mut self) -> io::Result<()> {
        let Some((entry, original)) = self.planted.take() else { return Ok(()) };
        self.memory()?.write_all_at(&original, entry)
    }

    fn memory(&self) -> io::Result<File> {
        File::options().read(true).write(true).open(format!("/proc/{}/mem", self.pid))
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // Both fail only if it has ended.
        let _ = self.uproot();
        let _ = request(libc::PTRACE_DETACH, self.pid, 0);
    }
}

/// The signal, and above it the `ptrace` event, of the next stop; `None` when the process ends.
fn next_stop(pid: u32) -> io::Result<Option<c_int>> {
    let pid = Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
    let options = WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT;
    Ok(retry_on_intr(|| waitid(WaitId::Pid(pid), options))?
        .and_then(|status| status.trapping_signal()))
}

/// Makes a request whose argument is a number.
fn request(request: c_uint, pid: u32, argument: c_int) -> io::Result<()> {
    // SAFETY: none of this file's callers names a request that takes a pointer.
    checked(unsafe { libc::ptrace(request as _, pid, 0usize, argument as usize) })
}

fn event_message(pid: u32) -> io::Result<u64> {
    let mut message = 0u64;
    // SAFETY: the kernel writes one word there.
    checked(unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, pid, 0usize, &raw mut message) })?;
    Ok(message)
}

/// If it stopped for the trap at `entry`, makes that its next instruction again.
fn rewind(pid: u32, entry: u64) -> io::Result<bool> {
    // Where `user_regs_struct` has the program counter, and how far a trap leaves it advanced.
    let (pc, past) = if cfg!(target_arch = "x86_64") { (16, 1) } else { (32, 0) };
    let mut registers = [0u64; size_of::<libc::user_regs_struct>() / 8];
    let transfer = |request, registers: &mut [u64]| {
        let (iov_base, iov_len) = (registers.as_mut_ptr().cast(), size_of_val(registers));
        let mut buffer = libc::iovec { iov_base, iov_len };
        // SAFETY: the kernel stays within the buffer that `iovec` describes.
        checked(unsafe { libc::ptrace(request, pid, libc::NT_PRSTATUS as usize, &raw mut buffer) })
    };
    transfer(libc::PTRACE_GETREGSET, &mut registers)?;
    if registers[pc] != entry + past {
        return Ok(false);
    }
    registers[pc] = entry;
    transfer(libc::PTRACE_SETREGSET, &mut registers).map(|()| true)
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
