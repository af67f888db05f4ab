//! The maps that the agent reads and writes in place. A `bpf(2)` map call would make the kernel
//! skip programs on the calling CPU meanwhile.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tripline_common::shared::{BATCH_LEN, Buffer, CpuState, EventCounters};

use super::loader::object::LoadedObject;
use crate::capture::Error;
use crate::sys::mapping::SharedMemory;

pub struct SharedMaps {
    cpus: SharedMemory,
    batches: SharedMemory,
    counters: SharedMemory,
    pub possible_cpus: u32,
    events: u32,
}

/// The words of one CPU's [`CpuState`], and its batch's length.
pub struct CpuWords<'a> {
    pub depth: &'a AtomicU64,
    pub open: &'a AtomicU64,
    pub open_for_ends: &'a AtomicU64,
    pub news: &'a AtomicU64,
    pub armed: &'a AtomicU64,
    pub losses: &'a AtomicU64,
    pub batch_len: &'a AtomicU64,
}

impl SharedMaps {
    pub fn map(object: &LoadedObject, possible_cpus: u32, events: u32) -> Result<Self, Error> {
        Ok(Self {
            cpus: object.mmap::<CpuState>("CPUS", possible_cpus)?,
            batches: object.mmap::<Buffer>("BUFFERS", possible_cpus)?,
            counters: object.mmap::<EventCounters>("COUNTERS", possible_cpus * events)?,
            possible_cpus,
            events,
        })
    }

    /// Plain memory that stands in for the kernel's.
    #[cfg(test)]
    pub fn anonymous(possible_cpus: u32, events: u32) -> Self {
        let per_cpu = |len: usize| SharedMemory::anonymous(len * possible_cpus as usize);
        Self {
            cpus: per_cpu(size_of::<CpuState>()),
            batches: per_cpu(size_of::<Buffer>()),
            counters: per_cpu(size_of::<EventCounters>() * events as usize),
            possible_cpus,
            events,
        }
    }

    /// Leaves records in a CPU's batch, as a program would.
    #[cfg(test)]
    pub fn fill_batch(&self, cpu: u32, records: &[u8]) {
        let start = cpu as usize * size_of::<Buffer>() + offset_of!(Buffer, bytes);
        (start..).zip(records).for_each(|(at, &byte)| self.batches.byte(at).store(byte, SeqCst));
        self.cpu(cpu).batch_len.store(records.len() as u64, SeqCst);
    }

    #[inline]
    pub fn cpu(&self, cpu: u32) -> CpuWords<'_> {
        let word = |offset| self.cpus.word(cpu as usize * size_of::<CpuState>() + offset);
        let batch = cpu as usize * size_of::<Buffer>();
        CpuWords {
            depth: word(offset_of!(CpuState, depth)),
            open: word(offset_of!(CpuState, open)),
            open_for_ends: word(offset_of!(CpuState, open_for_ends)),
            news: word(offset_of!(CpuState, news)),
            armed: word(offset_of!(CpuState, armed)),
            losses: word(offset_of!(CpuState, losses)),
            batch_len: self.batches.word(batch + offset_of!(Buffer, len)),
        }
    }

    /// Appends a copy of a CPU's batch. It is consistent only if the caller has raised the depth.
    pub fn copy_batch(&self, cpu: u32, len: usize, out: &mut Vec<u8>) {
        let start = cpu as usize * size_of::<Buffer>() + offset_of!(Buffer, bytes);
        self.batches.copy_to(start..start + len.min(BATCH_LEN), out);
    }

    /// The sum over all CPUs of the word at this offset in [`EventCounters`].
    pub fn total(&self, event: u16, offset: usize) -> u64 {
        (0..self.possible_cpus).map(|cpu| self.counter(cpu, event, offset).load(SeqCst)).sum()
    }

    /// The word at this offset in [`EventCounters`].
    #[inline]
    pub fn counter(&self, cpu: u32, event: u16, offset: usize) -> &AtomicU64 {
        let index = (cpu * self.events + u32::from(event)) as usize;
        self.counters.word(index * size_of::<EventCounters>() + offset)
    }
}
