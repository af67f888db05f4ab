//! The clock that the programs stamp records with.

use std::fs;

use rustix::time::{ClockId, clock_gettime};

const NANOS: i64 = 1_000_000_000;
/// A change in the wall clock's offset below this is an error of measurement, not a step.
const STEP: i64 = 50_000;

pub struct Clock {
    /// How far a time namespace puts this process's monotonic clock ahead of the kernel's.
    namespace_offset: i64,
    wall_offset: i64,
}

fn read(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * NANOS + time.tv_nsec
}

impl Clock {
    #[allow(clippy::new_without_default, reason = "it reads the host")]
    pub fn new() -> Self {
        // A kernel without time namespaces has no such file.
        let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let parts = offsets.lines().find_map(|line| line.strip_prefix("monotonic"));
        let parts = parts.unwrap_or_default().split_whitespace().flat_map(str::parse::<i64>);
        let namespace_offset = parts.zip([NANOS, 1]).map(|(part, unit)| part * unit).sum();
        Self { namespace_offset, wall_offset: 0 }
    }

    pub fn now(&self) -> u64 {
        (read(ClockId::Monotonic) - self.namespace_offset) as u64
    }

    /// What turns a timestamp into Unix time. It changes only when the wall clock is stepped.
    pub fn wall_offset(&mut self) -> i64 {
        // An interruption between the readings would pass for a step.
        for _ in 0..8 {
            let (before, wall, after) = (self.now(), read(ClockId::Realtime), self.now());
            let (offset, doubt) = (wall - before.midpoint(after) as i64, (after - before) as i64);
            if (offset - self.wall_offset).abs() <= STEP + doubt {
                break;
            }
            self.wall_offset = offset;
        }
        self.wall_offset
    }
}
