//! The agent's side of the table that has a mark for each thread.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem};

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use tripline_common::shared::{Translation, task};

use crate::capture::Error;
use crate::host::process::threads;
use crate::sys::mapping::SharedMemory;

/// Finds the id that the initial PID namespace has for one of ours.
pub struct Translator {
    pub _link: OwnedFd,
    pub answer: SharedMemory,
}

impl Translator {
    pub fn global_id(&self, tid: u32) -> Option<u32> {
        // The wait reaps nothing, and usually fails. Its tracepoint fires all the same.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let _ = waitid(WaitId::Pid(Pid::from_raw(tid as i32)?), options);
        Some(self.take(mem::offset_of!(Translation, global_id)) as u32).filter(|&id| id != 0)
    }

    pub fn take(&self, offset: usize) -> u64 {
        self.answer.word(offset).swap(0, SeqCst)
    }
}

pub struct Marks {
    pub(crate) table: SharedMemory,
    pub(crate) translator: Option<Translator>,
}

impl Marks {
    fn of(&self, tid: u32) -> Option<&AtomicU8> {
        let global =
            self.translator.as_ref().map_or(Some(tid), |translator| translator.global_id(tid));
        global.filter(|&id| id < task::LIMIT).map(|id| self.table.byte(id as usize))
    }

    /// Whether a thread is in scope, or `None` if it has gone.
    pub fn is_traced(&self, tid: u32) -> Option<bool> {
        self.of(tid).map(|mark| mark.load(SeqCst) & task::TRACED != 0)
    }

    pub(crate) fn set_thread(&self, tid: u32, mark: u8) -> Result<(), Error> {
        self.of(tid).ok_or(Error::NoThread(tid)).map(|byte| byte.store(mark, SeqCst))
    }

    /// A thread that is not marked yet can start others, so this looks until all that it finds
    /// have the mark. Any of them may have ended since the listing.
    pub(crate) fn set_processes(&self, list: impl Fn() -> Vec<u32>, mark: u8) -> Result<(), Error> {
        const MAX_PASSES: usize = 16;
        for _ in 0..MAX_PASSES {
            let mut were_all_marked = true;
            for pid in list() {
                let tids = match threads::of_process(pid) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    tids => tids?,
                };
                for byte in tids.into_iter().filter_map(|tid| self.of(tid)) {
                    were_all_marked &= byte.swap(mark, SeqCst) == mark;
                }
            }
            if were_all_marked {
                break;
            }
        }
        Ok(())
    }
}
