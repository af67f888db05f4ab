//! What is read from a counter.

use std::collections::BTreeMap;

use strum::EnumCount;

/// Why a count may be short.
#[derive(Clone, Copy, Debug, strum::EnumCount, strum::EnumIter)]
pub enum Missed {
    Setuid,
    Exec,
    Cgroup,
    Cpu,
}

impl Missed {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Setuid => "the kernel stopped counting a process that ran a setuid program",
            Self::Exec => "the watch ended in a process that ran a new program",
            Self::Cgroup => "the cgroup was made again and ran before it could be counted",
            Self::Cpu => "a CPU came online and ran before it could be counted",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub value: u64,
    /// The nanoseconds for which the event should have counted.
    pub enabled: u64,
    /// The nanoseconds for which it did count.
    pub running: u64,
    /// How often each [`Missed`] was noticed.
    pub missed: [u64; Missed::COUNT],
}

impl std::ops::AddAssign for Reading {
    fn add_assign(&mut self, other: Self) {
        self.value = self.value.wrapping_add(other.value);
        self.enabled = self.enabled.saturating_add(other.enabled);
        self.running = self.running.saturating_add(other.running);
        self.missed.iter_mut().zip(other.missed).for_each(|(sum, more)| *sum += more);
    }
}

/// The readings by row, and by CPU where counting is per CPU.
pub type Readings = BTreeMap<(usize, Option<u32>), Reading>;
