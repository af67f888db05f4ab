//! The tables and histograms of a summary.

use super::distribution::{Distribution, FINEST};
use super::groups::{Group, Groups};
use crate::decode::plain;
use crate::decode::put::Put;
use crate::sink::table;

const BAR_WIDTH: u64 = 40;
/// How many of a table's largest groups also get a histogram.
const HISTOGRAMS: usize = 3;

pub fn duration(nanoseconds: i128) -> String {
    let mut out = Vec::new();
    plain::put_duration(&mut out, nanoseconds.try_into().unwrap_or(u64::MAX));
    String::from_utf8_lossy(&out).into_owned()
}

fn row(numbers: impl IntoIterator<Item = impl ToString>, labels: &[String]) -> Vec<String> {
    numbers.into_iter().map(|it| it.to_string()).chain(labels.iter().cloned()).collect()
}

/// At most `limit` rows. Rates are over `elapsed` nanoseconds.
pub fn counts(out: &mut Vec<u8>, titles: &[String], groups: &Groups, elapsed: u64, limit: usize) {
    let ranked = groups.ranked(|it| it.count);
    let total: u64 = ranked.iter().map(|it| it.count).sum();
    if total == 0 {
        return;
    }
    let numbers = |count: u64| {
        let rate = match elapsed {
            0 => "-".into(),
            _ => format!("{:.1}", count as f64 * 1e9 / elapsed as f64),
        };
        [count.to_string(), rate, format!("{:.1}%", count as f64 * 100.0 / total as f64)]
    };
    let (shown, rest) = ranked.split_at(ranked.len().min(limit));
    let mut rows = vec![row(["COUNT", "RATE/s", "SHARE"], titles)];
    rows.extend(shown.iter().map(|it| row(numbers(it.count), &it.labels)));
    if !rest.is_empty() {
        let label = format!("({} more)", rest.len());
        rows.push(row(numbers(rest.iter().map(|it| it.count).sum()), &[label]));
    }
    out.push(b'\n');
    table::put(out, "", 3, &rows);
}

/// `what` is the name of the number, and `show` writes one.
pub fn distributions(
    out: &mut Vec<u8>,
    what: &str,
    titles: &[String],
    groups: &Groups,
    show: fn(i128) -> String,
) {
    let ranked = groups.ranked(|it| it.values.sum.abs());
    if ranked.is_empty() {
        return;
    }
    let heading = ["COUNT", "TOTAL", "MEAN", "MIN", "P50", "P90", "P99", "P99.9", "MAX"];
    let mut rows = vec![row(heading, titles)];
    for Group { labels, values, count } in &ranked {
        let [p50, p90, p99, p999] = values.quantiles([500, 900, 990, 999]);
        let mean = values.sum / i128::from(*count);
        let numbers = [values.sum, mean, values.min, p50, p90, p99, p999, values.max].map(show);
        rows.push(row(std::iter::once(count.to_string()).chain(numbers), labels));
    }
    out.put_display(format_args!("\n{what}:\n"));
    table::put(out, "", heading.len(), &rows);
    if groups.precision < FINEST {
        let error = 200.0 / f64::from(1 << groups.precision);
        out.put_display(format_args!("With so many groups, percentiles are within {error:.0}%.\n"));
    }
    for group in ranked.iter().take(HISTOGRAMS) {
        out.put_display(format_args!("\n{what} of {}:\n", group.labels.join(" ")));
        histogram(out, &group.values, show);
    }
}

fn histogram(out: &mut Vec<u8>, values: &Distribution, show: fn(i128) -> String) {
    let counts = values.by_power_of_two();
    let tallest = counts.values().copied().max().unwrap_or(1);
    let mut rows = vec![row(["FROM", "TO", "COUNT"], &[])];
    let next = |&near: &i128| Some(if near < 0 { near / 2 } else { (2 * near).max(1) });
    let all = std::iter::successors(counts.keys().next().copied(), next);
    for near in all.take_while(|near| counts.range(near..).next().is_some()) {
        let (far, count) = (2 * near - near.signum(), counts.get(&near).copied().unwrap_or(0));
        let bar = "#".repeat((count * BAR_WIDTH).div_ceil(tallest) as usize);
        rows.push(row([show(near.min(far)), show(near.max(far)), count.to_string()], &[bar]));
    }
    table::put(out, "", 3, &rows);
}
