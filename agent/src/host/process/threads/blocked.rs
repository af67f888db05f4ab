//! What a thread that is not running is doing.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use tripline_stream::model::record::until_nul;

/// This is the kernel's `PATH_MAX`.
const MAX_STRING_LEN: usize = 4096;

/// A thread that is not runnable. Two readings are equal only if it has not run between them.
#[derive(Debug, PartialEq)]
pub struct BlockedThread {
    pub tid: u32,
    pub pid: u32,
    pub uid: u32,
    /// The letter that `ps` shows.
    pub state: String,
    switches: [String; 2],
}

impl BlockedThread {
    /// Returns `None` for a thread that is runnable or gone.
    pub fn read(tid: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{tid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let value = |key: &str| {
            let mut values = status.lines().filter_map(|line| line.strip_prefix(key));
            values.next()?.split_whitespace().next().map(str::to_owned)
        };
        Some(Self {
            tid,
            pid: value("Tgid:")?.parse().ok()?,
            uid: value("Uid:")?.parse().ok()?,
            state: value("State:").filter(|state| !["R", "Z", "X"].contains(&state.as_str()))?,
            switches: [value("voluntary_ctxt_switches:")?, value("nonvoluntary_ctxt_switches:")?],
        })
    }

    pub fn comm(&self) -> Vec<u8> {
        let mut comm = fs::read(format!("/proc/{}/comm", self.tid)).unwrap_or_default();
        comm.pop();
        comm
    }

    /// The number and arguments of the 64-bit system call that it is in.
    pub fn syscall(&self) -> Option<(u32, [u64; 6])> {
        let line = fs::read_to_string(format!("/proc/{}/syscall", self.tid)).ok()?;
        let (number, words) = line.split_once(' ')?;
        let word = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let words: Vec<_> = words.split_whitespace().map(word).collect::<Option<_>>()?;
        let (&arguments, [sp, _]) = words.split_first_chunk()? else { return None };
        // A 32-bit task's numbers mean other calls, and only such a task has its stack this low.
        (*sp > u32::MAX.into()).then_some((number.parse().ok()?, arguments))
    }

    pub fn string_at(&self, address: u64) -> Option<Vec<u8>> {
        let (memory, mut text) =
            (File::open(format!("/proc/{}/mem", self.tid)).ok()?, vec![0; MAX_STRING_LEN]);
        let len = memory.read_at(&mut text, address).ok()?;
        Some(until_nul(&text[..len]).to_vec())
    }
}
