//! Sets up the programs' side of `--rate-limit`. The agent's side is `enrich::rate_limit`.

use tripline_common::rate_limit::RateLimit;
use tripline_common::settings::Settings;

use super::loader::object::MapSize;

#[derive(Clone, Copy, Default)]
pub struct RateLimitRequest {
    /// The most hits of each event that are recorded in a second, or zero for no limit.
    pub per_second: u32,
    /// Whether the agent applies the limit, because only it can tell which hits are wanted.
    pub is_applied_by_agent: bool,
}

impl RateLimitRequest {
    pub(super) fn describe(self, settings: &mut Settings) {
        settings.rate_limit = RateLimit::per_second(self.per_second);
        settings.sheds = (self.per_second > 0 && !self.is_applied_by_agent).into();
    }
}

pub fn map_size(events: u32) -> MapSize {
    MapSize::new("RATE_LIMITS", events)
}
