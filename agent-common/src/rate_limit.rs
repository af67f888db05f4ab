//! The rate limit, `--rate-limit`: a leaky bucket that the programs and the agent apply alike.

use zerocopy::{FromZeros, Immutable, IntoBytes};

#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct RateLimit {
    /// The nanoseconds that each recorded hit uses up, or zero for no limit.
    pub interval: u64,
    /// How many nanoseconds an event may use in advance.
    pub burst: u64,
}

impl RateLimit {
    /// It allows a second's worth at once. Zero is no limit.
    pub fn per_second(hits: u32) -> Self {
        let interval = 1_000_000_000u64.checked_div(hits.into()).unwrap_or(0);
        Self { interval, burst: interval * u64::from(hits) }
    }

    /// Whether a hit at `ts` is allowed, if its event has used up its rate until the time `used`.
    #[inline(always)]
    pub fn allows(self, used: u64, ts: u64) -> bool {
        used + self.interval <= ts + self.burst
    }
}
