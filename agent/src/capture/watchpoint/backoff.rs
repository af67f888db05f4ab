//! Disarms a watchpoint that turns hot. Its target pays for each trap, even one that is filtered or
//! shed.

use std::time::Duration;

use super::variables::Variables;
use crate::capture::sampler::Sampler;

const SECOND: u64 = 1_000_000_000;
const FIRST_PAUSE: u64 = SECOND;
/// A watchpoint that stays calm for this long starts again from the first pause.
const LONGEST_PAUSE: u64 = 64 * SECOND;

pub struct Backoff {
    name: String,
    variables: Variables,
    /// The nanoseconds that each trap uses up. A second's worth may be used in advance.
    interval: u64,
    used_until: u64,
    runs: u64,
    /// The last pause's start and end, once there has been one.
    pause: Option<(u64, u64)>,
    is_paused: bool,
}

impl Backoff {
    pub fn new(name: &str, variables: Variables, interval: u64) -> Self {
        let name = name.into();
        Self { name, variables, interval, used_until: 0, runs: 0, pause: None, is_paused: false }
    }

    /// When it is to be armed again, if it is disarmed.
    pub fn disarmed_until(&self) -> Option<u64> {
        self.pause.filter(|_| self.is_paused).map(|(_, until)| until)
    }

    /// `runs` counts the traps so far. Returns the start of a blind interval that ends now.
    pub fn tend(&mut self, sampler: &Sampler, runs: u64, now: u64, is_last: bool) -> Option<u64> {
        let traps = runs - std::mem::replace(&mut self.runs, runs);
        if let Some((from, until)) = self.pause.filter(|_| self.is_paused) {
            if now < until && !is_last {
                // A probe may have armed it on a new object.
                (traps > 0).then(|| sampler.disable());
                return None;
            }
            (self.is_paused, self.used_until) = (false, 0);
            self.variables.forget_values(sampler.number);
            if let Err(error) = sampler.enable() {
                log::warn!("cannot arm {} again: {error}", self.name);
            }
            return Some(from);
        }
        self.used_until = self.used_until.max(now) + traps * self.interval;
        if self.used_until > now + SECOND && !is_last {
            sampler.disable();
            let length = match self.pause {
                Some((from, until)) if now < until + LONGEST_PAUSE => 2 * (until - from),
                _ => FIRST_PAUSE,
            };
            let length = length.min(LONGEST_PAUSE);
            (self.pause, self.is_paused) = (Some((now, now + length)), true);
            let (name, length) = (&self.name, Duration::from_nanos(length));
            log::warn!("{name} is hit more often than the rate limit: disarmed for {length:?}");
        }
        None
    }
}
