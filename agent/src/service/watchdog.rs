//! Tells systemd how the service is doing: its status line, and its watchdog.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use super::pipeline::stats::{Losses, PipelineStats};
use super::status::{CaptureState, ServiceStatus, SharedStatus};
use crate::capture::OpenSpans;

const LONGEST_TICK: Duration = Duration::from_secs(10);
/// A capture that does not advance for this many ticks has stalled.
const STALL_TICKS: u32 = 3;

/// How often the service looks at itself, and how often an idle capture shows that it is alive.
pub fn tick() -> Duration {
    sd_notify::watchdog_enabled().map_or(LONGEST_TICK, |timeout| LONGEST_TICK.min(timeout / 5))
}

pub fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        log::warn!("cannot notify systemd: {error}");
    }
}

/// What one run of a capture looked like at the last tick.
struct Observation {
    stats: Weak<PipelineStats>,
    advances: u64,
    still_for: u32,
    matched: u64,
}

/// The watchdog is fed only while every capture's watermark advances.
pub async fn watch(shared: SharedStatus) -> Infallible {
    let (mut seen, mut last) = (HashMap::<String, Observation>::new(), Instant::now());
    loop {
        tokio::time::sleep(tick()).await;
        let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
        let (mut before, mut matched) = (std::mem::take(&mut seen), 0);
        for (name, status) in shared.overview().captures {
            let Some(stats) = status.running() else { continue };
            let earlier =
                before.remove(&name).filter(|earlier| earlier.stats.as_ptr() == Arc::as_ptr(stats));
            let advances = stats.live.merger.advances.load(Relaxed);
            let still = earlier.as_ref().filter(|earlier| earlier.advances == advances);
            if let Err(error) = stats.live.open_spans.iter().try_for_each(OpenSpans::make_room) {
                log::warn!("{name}: cannot read the open spans: {error}");
            }
            let counts = stats.counts().events;
            let now = Observation {
                stats: Arc::downgrade(stats),
                advances,
                still_for: still.map_or(0, |earlier| earlier.still_for + 1),
                matched: counts.iter().map(|event| event.hits.saturating_sub(event.filtered)).sum(),
            };
            matched += now.matched.saturating_sub(earlier.map_or(0, |earlier| earlier.matched));
            if now.still_for == STALL_TICKS {
                log::error!("{name}: the pipeline has stalled");
            }
            if let Some(status) = shared.lock().captures.get_mut(&name) {
                status.stalled = now.still_for >= STALL_TICKS;
            }
            seen.insert(name, now);
        }
        let line = status_line(&shared.overview(), Some(matched as f64 / elapsed.as_secs_f64()));
        // An idle capture's heartbeat has the same period as this loop, so it may miss one tick.
        match seen.values().all(|run| run.still_for <= 1) {
            true => notify(&[NotifyState::Status(&line), NotifyState::Watchdog]),
            false => notify(&[NotifyState::Status(&line)]),
        }
    }
}

pub fn losses(overview: &ServiceStatus) -> String {
    let Losses { lost, dropped } = overview.losses();
    format!("{lost} lost, {dropped} dropped by outputs")
}

pub fn status_line(overview: &ServiceStatus, rate: Option<f64>) -> String {
    let running =
        overview.captures.values().filter(|status| status.state == CaptureState::Running).count();
    let rate = rate.map(|rate| format!("{rate:.0} events/s, ")).unwrap_or_default();
    let refused = if overview.refused { "; the last reload was refused" } else { "" };
    let (all, losses) = (overview.captures.len(), losses(overview));
    format!("{running} of {all} captures running; {rate}{losses}{refused}")
}
