//! Opens each CPU's ring, at a size that the machine can afford.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use crate::capture::Error;
use crate::host::available;
use crate::host::cpus::hotplug::OnlinePeriod;
use crate::perf;
use crate::perf::{Event, Request, Target, abi};
use crate::spec::event::Rate;
use crate::sys::bpf;
use crate::sys::ring::Ring;

const DEFAULT_SIZE: usize = 8 << 20;
/// Past 8 CPUs, default rings shrink to stay within this, down to the size below.
const DEFAULT_TOTAL: usize = 64 << 20;
const LEAST_DEFAULT_SIZE: usize = 512 << 10;
/// The smallest ring, which just holds the largest record and its batch.
const LEAST_SIZE: usize = 64 << 10;

pub struct OpenRing {
    pub ring: Ring,
    /// This becomes readable when the ring is an eighth full.
    pub event: Event,
    pub life: OnlinePeriod,
}

pub struct Rings {
    /// The map in which the programs find the rings.
    map: OwnedFd,
    size: usize,
}

fn default_size(cpus: usize) -> usize {
    let share = 1 << (DEFAULT_TOTAL / cpus.max(1)).ilog2();
    share.clamp(LEAST_DEFAULT_SIZE, DEFAULT_SIZE)
}

impl Rings {
    /// A ring for each of these CPUs, of the `expected` that may need one in the end. The default
    /// size gives way to the limit on locked memory.
    pub fn open_all(
        map: OwnedFd,
        cpus: &[u32],
        expected: usize,
        size: Option<usize>,
    ) -> Result<(Self, Vec<OpenRing>), Error> {
        let mut rings = Self {
            map,
            size: size.unwrap_or(default_size(expected)).max(LEAST_SIZE).next_power_of_two(),
        };
        // The kernel would call the OOM killer rather than refuse.
        let total = (rings.size * cpus.len()) as u64;
        if let Some(available) =
            size.and_then(|_| available::on_machine()).filter(|bytes| total > bytes / 2)
        {
            return Err(Error::RingsTooLarge { total, available });
        }
        loop {
            match cpus.iter().map(|&cpu| rings.open(cpu)).collect() {
                Err(Error::Ring { source, .. })
                    if source.kind() == io::ErrorKind::PermissionDenied
                        && size.is_none()
                        && rings.size > LEAST_SIZE =>
                {
                    rings.size /= 2;
                    log::debug!("locked memory is limited: trying rings of {} bytes", rings.size);
                }
                opened => return Ok((rings, opened?)),
            }
        }
    }

    /// Gives the programs on a CPU a new ring.
    pub fn open(&self, cpu: u32) -> Result<OpenRing, Error> {
        let (size, life) = (self.size, OnlinePeriod::of(cpu));
        let request =
            Request::software(format!("the ring of CPU {cpu}"), abi::PERF_COUNT_SW_BPF_OUTPUT)
                .on(Target::Everything, Some(cpu))
                .rate(Rate::Period(1))
                .with(|attr| {
                    attr.sample_type = abi::PERF_SAMPLE_RAW.into();
                    attr.set_disabled(0);
                    attr.set_watermark(1);
                    attr.wakeup_watermark = (size / 8) as u32;
                });
        let event = perf::open(&request)?;
        let ring =
            Ring::map(event.as_fd(), size).map_err(|source| Error::Ring { cpu, size, source })?;
        bpf::set_elements(self.map.as_fd(), cpu, &event.as_fd().as_raw_fd().to_ne_bytes())?;
        Ok(OpenRing { ring, event, life })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn default_rings_stay_within_their_stated_totals() {
        let total = |cpus| cpus * super::default_size(cpus);
        assert!((1..=128).all(|cpus| total(cpus) <= 64 << 20));
        assert_eq!([2, 256].map(total), [16 << 20, 128 << 20]);
    }
}
