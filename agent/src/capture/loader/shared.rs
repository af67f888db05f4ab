//! The maps that the agent reads and writes in place. A `bpf(2)` map call would make the kernel
//! skip programs on the calling CPU meanwhile.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;

use tripline_common::shared::{BATCH_LEN, Buffer, Counters, Cpu};

use super::object::Object;
use crate::capture::Error;
use crate::sys::mapping::Mapping;

pub struct Shared {
    cpus: Mapping,
    batches: Mapping,
    counters: Mapping,
    pub possible_cpus: u32,
    events: u32,
}

/// The words of one CPU's [`Cpu`], and its batch's length.
pub struct CpuWords<'a> {
    pub depth: &'a AtomicU64,
    pub open: &'a AtomicU64,
    pub open_for_ends: &'a AtomicU64,
    pub news: &'a AtomicU64,
    pub armed: &'a AtomicU64,
    pub losses: &'a AtomicU64,
    pub batch_len: &'a AtomicU64,
}

pub fn map<T>(object: &Object, name: &str, entries: u32) -> Result<Mapping, Error> {
    Mapping::of(object.map(name), size_of::<T>() * entries.max(1) as usize)
        .map_err(|source| Error::Map { name: name.into(), source })
}

impl Shared {
    pub fn map(object: &Object, possible_cpus: u32, events: u32) -> Result<Self, Error> {
        Ok(Self {
            cpus: map::<Cpu>(object, "CPUS", possible_cpus)?,
            batches: map::<Buffer>(object, "BUFFERS", possible_cpus)?,
            counters: map::<Counters>(object, "COUNTERS", possible_cpus * events)?,
            possible_cpus,
            events,
        })
    }

    #[inline]
    pub fn cpu(&self, cpu: u32) -> CpuWords<'_> {
        let word = |offset| self.cpus.word(cpu as usize * size_of::<Cpu>() + offset);
        let batch = cpu as usize * size_of::<Buffer>();
        CpuWords {
            depth: word(offset_of!(Cpu, depth)),
            open: word(offset_of!(Cpu, open)),
            open_for_ends: word(offset_of!(Cpu, open_for_ends)),
            news: word(offset_of!(Cpu, news)),
            armed: word(offset_of!(Cpu, armed)),
            losses: word(offset_of!(Cpu, losses)),
            batch_len: self.batches.word(batch + offset_of!(Buffer, len)),
        }
    }

    /// For the holder of the CPU's depth.
    pub fn copy_batch(&self, cpu: u32, len: usize, out: &mut Vec<u8>) {
        let start = cpu as usize * size_of::<Buffer>() + offset_of!(Buffer, bytes);
        self.batches.copy_to(start..start + len.min(BATCH_LEN), out);
    }

    /// The word at this offset in [`Counters`].
    #[inline]
    pub fn counter(&self, cpu: u32, event: u16, offset: usize) -> &AtomicU64 {
        let index = (cpu * self.events + u32::from(event)) as usize;
        self.counters.word(index * size_of::<Counters>() + offset)
    }
}
