//! What `/metrics` shows. `docs/metrics.md` describes each family.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use procfs::WithCurrentSystemInfo;
use procfs::process::Process;
use strum::{IntoEnumIterator, VariantArray};
use tripline_common::aggregation::BUCKETS;
use tripline_stream::loss::Cause;
use tripline_stream::output::prometheus::{Exposition, Family, Labels};

use super::pipeline::stats::PipelineStats;
use super::status::{CaptureState, ServiceStatus};
use crate::capture::kernel_memory;
use crate::plan::metrics::{MetricsPlan, SeriesKind, SeriesRow};

macro_rules! families {
    ($($constant:ident: $kind:ident $name:ident $help:literal;)+) => {$(
        const $constant: Family =
            Family { name: stringify!($name), kind: stringify!($kind), help: $help };
    )+};
}

families! {
    EVENTS: counter tripline_events_total "Hits that passed their filter, counted before any are shed.";
    SPANS: histogram tripline_span_duration_seconds "The time from a span's start to its end.";
    OPEN_SPANS: gauge tripline_spans_open "Spans that have started and not ended.";
    DROPPED_SPANS: counter tripline_spans_dropped_total "Starts that gave no span: discarded, evicted or unfinished.";
    FIELDS: histogram tripline_field_value "The values of a field named in hist.";
    COUNTER: counter tripline_perf_total "A perf counter, scaled up for the time that it was not counting.";
    LEVEL: gauge tripline_perf_level "A perf counter that is a level.";

    HITS: counter tripline_hits_total "Hits in scope.";
    FILTERED: counter tripline_filtered_total "Hits that a filter rejected.";
    EMITTED: counter tripline_emitted_total "Hits that reached the outputs' queues.";
    LOST: counter tripline_lost_total "Hits that are missing from the stream.";
    SKIPPED: counter tripline_skipped_total "Runs that the kernel withheld from the program, in scope or not.";
    GAPS: counter tripline_gaps_total "Gaps marked in the stream, blind intervals included.";
    LATE: counter tripline_late_total "Events that came out of order because the merger was full.";
    LAG: gauge tripline_watermark_lag_seconds "How far the watermark was behind the clock at the last round.";
    QUEUE: gauge tripline_queue_bytes "What the merger holds.";

    DELIVERED: counter tripline_output_delivered_total "Events and spans that an output stored or sent.";
    DROPPED: counter tripline_output_dropped_total "Events and spans that an output did not.";
    REJECTED: counter tripline_output_rejected_total "Records that a collector took and said it would not keep.";
    OUTPUT_QUEUE: gauge tripline_output_queue_bytes "What waits for an output.";
    OUTPUT_UP: gauge tripline_output_up "Whether an output's last attempt worked.";

    STATE: gauge tripline_capture_state "1 for the state that a capture is in.";
    STALLED: gauge tripline_capture_stalled "Whether a capture's watermark has stopped moving.";
    RELOADS: counter tripline_config_reloads_total "Reloads, refused ones included.";
    RELOADED: gauge tripline_config_last_reload_successful "Whether the last reload was accepted.";
    BUILD: gauge tripline_build_info "1, with the version.";

    KERNEL_MEMORY: gauge tripline_kernel_memory_bytes "What the captures take in the kernel.";

    CPU: counter process_cpu_seconds_total "User and system time.";
    MEMORY: gauge process_resident_memory_bytes "Resident memory.";
    DESCRIPTORS: gauge process_open_fds "Open descriptors.";
    STARTED: gauge process_start_time_seconds "When the service started, in Unix time.";
}

const SECOND: f64 = 1e9;
/// Spans' buckets run from about a microsecond to about a minute.
const SPAN_BUCKETS: std::ops::RangeInclusive<usize> = 10..=36;
const RESERVED: [&str; 9] =
    ["capture", "event", "span", "field", "overflow", "le", "quantile", "job", "instance"];

pub fn render(overview: &ServiceStatus) -> Result<String> {
    let (mut out, none) = (Exposition::default(), Labels::default());
    for (name, status) in &overview.captures {
        let capture = none.with("capture", name);
        for &state in CaptureState::VARIANTS {
            out.add(STATE, &capture.with("state", state.into()), u8::from(state == status.state));
        }
        out.add(STALLED, &capture, u8::from(status.stalled));
        out.add(GAPS, &capture, status.gaps());
        if let Some(stats) = &status.stats {
            put_counts(&mut out, &capture, stats);
            put_outputs(&mut out, &capture, stats);
            put_spans(&mut out, &capture, stats)?;
            if let Some(plan) = &stats.live.plan {
                put_series(&mut out, &capture, plan, stats.rows()?);
            }
        }
        for (row, value) in
            status.counters.as_ref().map_or(Ok(Vec::new()), |counters| counters.read())?
        {
            let labels = capture.with("event", &row.name).with("unit", &row.unit);
            out.add(if row.is_snapshot { LEVEL } else { COUNTER }, &labels, value);
        }
    }
    out.add(RELOADS, &none, overview.reloads);
    out.add(RELOADED, &none, u8::from(!overview.refused));
    out.add(BUILD, &none.with("version", env!("CARGO_PKG_VERSION")), 1);

    for (kind, bytes) in kernel_memory()? {
        out.add(KERNEL_MEMORY, &none.with("kind", kind), bytes);
    }
    let process = Process::myself()?;
    let (stat, ticks) = (process.stat()?, procfs::ticks_per_second() as f64);
    out.add(CPU, &none, (stat.utime + stat.stime) as f64 / ticks);
    out.add(MEMORY, &none, stat.rss_bytes().get());
    out.add(DESCRIPTORS, &none, process.fd_count()?);
    out.add(STARTED, &none, procfs::boot_time_secs()? as f64 + stat.starttime as f64 / ticks);
    Ok(out.into_text())
}

fn put_counts(out: &mut Exposition, capture: &Labels, stats: &PipelineStats) {
    let summary = stats.counts();
    for (name, counts) in stats.events.iter().zip(&summary.events) {
        let event = capture.with("event", name);
        out.add(HITS, &event, counts.hits);
        out.add(FILTERED, &event, counts.filtered);
        out.add(EMITTED, &event, counts.emitted);
        out.add(SKIPPED, &event, counts.skipped.unwrap_or(0));
        // A series that first appears above zero has no rate, so the usual causes start at zero.
        for cause in Cause::iter() {
            let usual = matches!(cause, Cause::RingFull | Cause::RateLimit).then_some(&0);
            if let Some(count) = counts.lost.get(&cause).or(usual) {
                out.add(LOST, &event.with("cause", cause.into()), count);
            }
        }
    }

    out.add(LATE, capture, summary.late);
    out.add(LAG, capture, stats.live.merger.lag.load(Relaxed) as f64 / SECOND);
    out.add(QUEUE, capture, stats.live.merger.held_bytes.load(Relaxed));
}

fn put_spans(out: &mut Exposition, capture: &Labels, stats: &PipelineStats) -> Result<()> {
    for (name, counts, open) in stats.spans()? {
        let span = capture.with("span", &name);
        open.inspect(|open| out.add(OPEN_SPANS, &span, open));
        for (cause, count) in [
            ("discarded", counts.discarded),
            ("evicted", counts.evicted),
            ("unfinished", counts.unfinished),
        ] {
            out.add(DROPPED_SPANS, &span.with("cause", cause), count);
        }
    }
    Ok(())
}

fn put_outputs(out: &mut Exposition, capture: &Labels, stats: &PipelineStats) {
    for queue in &stats.queues {
        let output = capture.with("output", queue.name);
        out.add(DELIVERED, &output, queue.delivered.load(Relaxed));
        out.add(REJECTED, &output, queue.rejected.load(Relaxed));
        out.add(OUTPUT_QUEUE, &output, queue.bytes());
        out.add(OUTPUT_UP, &output, u8::from(!queue.failing.load(Relaxed)));
        for (name, dropped) in stats.events.iter().zip(&queue.dropped) {
            out.add(DROPPED, &output.with("event", name), dropped.load(Relaxed));
        }
    }
}

/// Valid and distinct label names for the fields in `by`.
fn label_names(by: &[String]) -> Vec<String> {
    let mut names = Vec::new();
    for field in by {
        let mut name = field.replace(|symbol: char| !symbol.is_ascii_alphanumeric(), "_");
        while RESERVED.contains(&name.as_str())
            || names.contains(&name)
            || !name.starts_with(char::is_alphabetic)
        {
            name.insert_str(0, "field_");
        }
        names.push(name);
    }
    names
}

fn put_series(out: &mut Exposition, capture: &Labels, plan: &MetricsPlan, rows: Vec<SeriesRow>) {
    let names = label_names(&plan.wanted.by);
    // Values that differ only past the length of a label give the same one.
    let mut merged = BTreeMap::<_, Vec<u64>>::new();
    for SeriesRow { series: number, labels: values, words } in rows {
        let series = &plan.series[number];
        let own = match &series.kind {
            SeriesKind::Count { .. } => capture.with("event", &series.name),
            SeriesKind::Field { name, .. } => {
                capture.with("event", &series.name).with("field", name)
            }
            SeriesKind::Span(_) => capture.with("span", &series.name),
        };
        let labels = match values {
            Some(values) => (series.labels.iter().zip(values))
                .fold(own, |labels, (label, value)| labels.with(&names[label.column], &value)),
            None if series.labels.is_empty() => own,
            None if series.is_count() || words.iter().any(|&word| word != 0) => {
                own.with("overflow", "true")
            }
            None => continue,
        };
        let total = merged.entry((number, labels)).or_insert_with(|| vec![0; words.len()]);
        total.iter_mut().zip(words).for_each(|(total, word)| *total = total.wrapping_add(word));
    }
    for ((number, labels), words) in merged {
        let series = &plan.series[number];
        let (family, shown, unit) = match series.kind {
            SeriesKind::Count { .. } => {
                out.add(EVENTS, &labels, words[0]);
                continue;
            }
            SeriesKind::Field { .. } => (FIELDS, 0..=BUCKETS - 2, 1.0),
            SeriesKind::Span(_) => (SPANS, SPAN_BUCKETS, SECOND),
        };
        let (first, last, counts) = (*shown.start(), *shown.end(), &words[1..]);
        // The first bucket that is shown also takes all those below it.
        let count = |index| counts[if index == first { 0 } else { index }..=index].iter().sum();
        let buckets = shown.map(|index| ((1u64 << index) as f64 / unit, count(index)));
        let sum = if series.is_signed() { words[0] as i64 as f64 } else { words[0] as f64 };
        out.histogram(family, &labels, buckets, counts[last + 1..].iter().sum(), sum / unit);
    }
}
