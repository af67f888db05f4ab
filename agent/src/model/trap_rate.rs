//! Notices a watch that traps so often that it slows its target.

const SECOND: u64 = 1_000_000_000;
/// A trap takes from one microsecond to ten, so at this rate the target loses up to a tenth.
const HOT_PER_SECOND: u64 = 10_000;
/// Fewer than this cost too little to mention, however close together.
const LEAST_TRAPS: u64 = 5_000;

pub struct TrapRate {
    name: String,
    /// The time and the count at the last look, until it has warned.
    last: Option<(u64, u64)>,
}

impl TrapRate {
    pub fn new(name: &str, now: u64) -> Self {
        Self { name: name.into(), last: Some((now, 0)) }
    }

    pub fn has_warned(&self) -> bool {
        self.last.is_none()
    }

    /// Takes the traps so far, and warns once. `remedy` is what only this command can do about it.
    pub fn observe(&mut self, traps: u64, now: u64, remedy: &str) {
        let Some((then, before)) = self.last else { return };
        let more = traps.saturating_sub(before);
        let rate = more.saturating_mul(SECOND) / now.saturating_sub(then).max(1);
        self.last = (more < LEAST_TRAPS || rate < HOT_PER_SECOND).then_some((now, traps));
        if self.has_warned() {
            log::warn!(
                "{} traps {rate} times a second, and each trap stops its target for microseconds. \
                 Watch fewer bytes, or writes alone (:w), or {remedy}",
                self.name
            );
        }
    }
}
