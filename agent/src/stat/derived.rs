//! The figures that perf derives from counts: rates, ratios and utilisation.

use std::collections::HashMap;

use super::results::{CountLine, Figure};
use crate::perf::abi;
use crate::perf::abi::perf_event_attr;

/// Counts are comparable when they are of the same CPU, PMU and modes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CountKey {
    type_: u32,
    config: u64,
    cpu: Option<u32>,
    excluded: [u64; 2],
}

impl CountKey {
    fn of(attr: &perf_event_attr, cpu: Option<u32>) -> Self {
        let excluded = [attr.exclude_user(), attr.exclude_kernel()];
        Self { type_: attr.type_, config: attr.config, cpu, excluded }
    }

    fn is_clock(self) -> bool {
        self.type_ == abi::PERF_TYPE_SOFTWARE && self.config <= abi::PERF_COUNT_SW_TASK_CLOCK.into()
    }

    /// Returns the event to divide by, with the ratio's factor and unit.
    fn ratio(self) -> Option<(Self, f64, &'static str)> {
        const MISS: u32 = abi::PERF_COUNT_HW_CACHE_RESULT_MISS << 16;
        let cycles = abi::PERF_COUNT_HW_CPU_CYCLES;
        let (event, factor, unit) = match (self.type_, self.config as u32) {
            (abi::PERF_TYPE_HARDWARE, event) => match event {
                abi::PERF_COUNT_HW_INSTRUCTIONS => (cycles, 1.0, "insn per cycle"),
                abi::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND => {
                    (cycles, 100.0, "% frontend cycles idle")
                }
                abi::PERF_COUNT_HW_STALLED_CYCLES_BACKEND => {
                    (cycles, 100.0, "% backend cycles idle")
                }
                abi::PERF_COUNT_HW_BRANCH_MISSES => {
                    (abi::PERF_COUNT_HW_BRANCH_INSTRUCTIONS, 100.0, "% of all branches")
                }
                abi::PERF_COUNT_HW_CACHE_MISSES => {
                    (abi::PERF_COUNT_HW_CACHE_REFERENCES, 100.0, "% of all cache refs")
                }
                _ => return None,
            },
            (abi::PERF_TYPE_HW_CACHE, event) if event & MISS != 0 => {
                (event & !MISS, 100.0, "% of these accesses")
            }
            _ => return None,
        };
        // On a hybrid CPU the high half of `config` names the PMU, which both events must share.
        let config = self.config & !u64::from(abi::PERF_HW_EVENT_MASK) | u64::from(event);
        Some((Self { config, ..self }, factor, unit))
    }
}

/// Gives each line its figure, if it has one.
pub(super) fn fill(lines: &mut [CountLine], elapsed_seconds: f64) {
    let counted =
        |line: &CountLine| Some((CountKey::of(&line.row.attr?, line.cpu), line.count.ok()?.value));
    let counts: HashMap<_, _> = lines.iter().filter_map(counted).collect();
    let clocks = lines.iter().filter_map(counted).filter(|(key, _)| key.is_clock());
    let cpu_seconds: HashMap<_, _> = clocks.map(|(key, count)| (key.cpu, count / 1e9)).collect();
    for line in lines {
        let Some((key, count)) = counted(line) else { continue };
        let ratio = key
            .ratio()
            .and_then(|(other, factor, unit)| Some((factor * count / counts.get(&other)?, unit)));
        let rate =
            cpu_seconds.get(&key.cpu).filter(|_| line.row.unit.is_empty()).map(
                |seconds| match count / seconds {
                    // Hardware event 0 is cycles.
                    rate if key.type_ == abi::PERF_TYPE_HARDWARE && key.config as u32 == 0 => {
                        (rate / 1e9, "GHz")
                    }
                    rate @ 1e9.. => (rate / 1e9, "G/sec"),
                    rate @ 1e6.. => (rate / 1e6, "M/sec"),
                    rate @ 1e3.. => (rate / 1e3, "K/sec"),
                    rate => (rate, "/sec"),
                },
            );
        let utilisation = key.is_clock().then(|| (count / 1e9 / elapsed_seconds, "CPUs utilized"));
        let figure = utilisation.or(ratio).or(rate).filter(|(value, _)| value.is_finite());
        line.figure = figure.map(|(value, unit)| Figure { value, unit });
    }
}
