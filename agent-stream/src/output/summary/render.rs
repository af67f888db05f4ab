//! The tables and histograms of a summary.

use super::distribution::{Distribution, FINEST};
use super::groups::{Group, Groups};
use super::number::Quantity;
use crate::decode::plain;
use crate::decode::put::Put;
use crate::output::table;

const BAR_WIDTH: u128 = 40;
/// How many of a table's largest groups also get a histogram.
const HISTOGRAMS: usize = 3;
/// A longer run of a histogram's empty rows is written as one.
const MAX_EMPTY_ROWS: usize = 8;

/// What a table says besides its rows.
#[derive(Clone, Copy)]
pub struct Heading<'a> {
    /// The titles of the columns of keys.
    pub titles: &'a [String],
    /// What the stream lacks, as a sentence.
    pub gaps: Option<&'a str>,
}

pub fn duration(nanoseconds: Quantity) -> String {
    let mut out = Vec::new();
    let whole = match nanoseconds {
        Quantity::Integer(number) => number.try_into().unwrap_or(u64::MAX),
        Quantity::Float(number) => number as u64,
    };
    plain::put_duration(&mut out, whole);
    String::from_utf8_lossy(&out).into_owned()
}

fn row(numbers: impl IntoIterator<Item = impl ToString>, labels: &[String]) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).chain(labels.iter().cloned()).collect()
}

fn put_note(out: &mut Vec<u8>, note: Option<impl AsRef<str>>) {
    note.inspect(|note| out.put_display(format_args!("{}\n", note.as_ref())));
}

fn eviction(groups: &Groups, lacks: String) -> Option<String> {
    groups.other().map(|_| {
        format!("Too many keys to keep: the smallest share a row, and any may lack up to {lacks}.")
    })
}

/// Writes a table of at most `limit` rows. Rates are over `elapsed` nanoseconds.
pub fn counts(out: &mut Vec<u8>, heading: Heading, groups: &Groups, elapsed: u64, limit: usize) {
    let ranked = groups.ranked();
    let sums = |groups: &mut dyn Iterator<Item = &&Group>| {
        groups.fold((0u128, 0u128), |(count, samples), group| {
            (count + u128::from(group.size.count), samples + u128::from(group.samples))
        })
    };
    let (total, all_samples) = sums(&mut ranked.iter().chain(&groups.other()));
    if all_samples == 0 {
        return;
    }
    let columns = if total == all_samples { 3 } else { 4 };
    let line = |(count, samples): (u128, u128), labels: &[String]| {
        let rate = match elapsed {
            0 => "-".into(),
            _ => format!("{:.1}", count as f64 * 1e9 / elapsed as f64),
        };
        let share = format!("{:.1}%", count as f64 * 100.0 / total.max(1) as f64);
        row(&[count.to_string(), rate, share, samples.to_string()][..columns], labels)
    };
    let own_line =
        |group: &Group| line((group.size.count.into(), group.samples.into()), &group.labels);
    let (shown, rest) = ranked.split_at(ranked.len().min(limit));
    let mut rows = vec![row(&["COUNT", "RATE/s", "SHARE", "SAMPLES"][..columns], heading.titles)];
    rows.extend(shown.iter().copied().map(own_line));
    if !rest.is_empty() {
        rows.push(line(sums(&mut rest.iter()), &[format!("({} more)", rest.len())]));
    }
    rows.extend(groups.other().map(own_line));
    out.push(b'\n');
    table::put(out, "", columns, &rows);
    put_note(out, heading.gaps);
    put_note(out, eviction(groups, groups.error.count.to_string()));
}

/// Writes the percentiles, and then histograms of the largest groups.
pub fn distributions(
    out: &mut Vec<u8>,
    what: &str,
    heading: Heading,
    groups: &Groups,
    show: fn(Quantity) -> String,
) {
    percentiles(out, what, heading, groups, show);
    for group in groups.ranked().iter().filter(|group| group.values.count > 0).take(HISTOGRAMS) {
        out.put_display(format_args!("\n{what} of {}:\n", group.labels.join(" ")));
        histogram(out, &group.values, show);
    }
}

/// `what` is the name of the number, and `show` writes one.
pub fn percentiles(
    out: &mut Vec<u8>,
    what: &str,
    heading: Heading,
    groups: &Groups,
    show: fn(Quantity) -> String,
) {
    let ranked = groups.ranked();
    let all = || ranked.iter().copied().chain(groups.other());
    let columns = ["COUNT", "TOTAL", "MEAN", "MIN", "P50", "P90", "P99", "P99.9", "MAX"];
    let mut rows = vec![row(columns, heading.titles)];
    for Group { labels, values, .. } in all().filter(|group| group.values.count > 0) {
        let [p50, p90, p99, p999] = values.quantiles([500, 900, 990, 999]);
        let numbers =
            [values.sum.brief(), values.mean(), values.min, p50, p90, p99, p999, values.max];
        rows.push(row([values.count.to_string()].into_iter().chain(numbers.map(show)), labels));
    }
    let unknown: u128 = all().map(|group| u128::from(group.size.count - group.values.count)).sum();
    if rows.len() == 1 && unknown == 0 {
        return;
    }
    out.put_display(format_args!("\n{what}:\n"));
    table::put(out, "", columns.len(), &rows);
    put_note(out, heading.gaps);
    let left_out = || format!("Left out: {unknown} that were unreadable or not a number.");
    put_note(out, (unknown > 0).then(left_out));
    let total = show(Quantity::Float(groups.error.magnitude).brief());
    put_note(out, eviction(groups, format!("{}, and {total} of its total", groups.error.count)));
    if groups.precision < FINEST {
        let error = 200.0 / f64::from(1 << groups.precision);
        out.put_display(format_args!("With so many groups, percentiles are within {error:.0}%.\n"));
    }
}

/// The least and greatest value of the power of two whose value nearest to zero is `near`. Of a
/// float's, the one that is farther from zero belongs to the next.
fn bounds(near: f64, has_floats: bool) -> [Quantity; 2] {
    let [inner, outer] = match near as i128 {
        _ if has_floats => [near, 2.0 * near].map(|bound| Quantity::Float(bound).brief()),
        near => [near, (2 * near - near.signum()).max(i64::MIN.into())].map(Quantity::Integer),
    };
    if near < 0.0 { [outer, inner] } else { [inner, outer] }
}

fn histogram(out: &mut Vec<u8>, values: &Distribution, show: fn(Quantity) -> String) {
    let counts = values.by_power_of_two();
    let tallest = counts.iter().map(|(_, count)| *count).max().unwrap_or(1);
    let least = if values.has_floats { f64::MIN_POSITIVE } else { 1.0 };
    let next = |near: &f64| match *near {
        f64::NEG_INFINITY => Some(-(2f64.powi(f64::MAX_EXP - 1))),
        near if near == -least => Some(0.0),
        near if near < 0.0 => Some(near / 2.0),
        near => Some((2.0 * near).max(least)),
    };
    let line = |first: f64, last: f64, count: u64| {
        let bar = "#".repeat((u128::from(count) * BAR_WIDTH).div_ceil(tallest.into()) as usize);
        let ([from, _], [_, to]) =
            (bounds(first, values.has_floats), bounds(last, values.has_floats));
        row([show(from), show(to), count.to_string()], &[bar])
    };
    let mut rows = vec![row(["FROM", "TO", "COUNT"], &[])];
    for (position, &(near, count)) in counts.iter().enumerate() {
        rows.push(line(near, near, count));
        let Some((following, _)) = counts.get(position + 1) else { break };
        let empty = std::iter::successors(next(&near), next).take_while(|bound| bound < following);
        match Vec::from_iter(empty)[..] {
            [first, ref between @ .., last] if between.len() + 2 > MAX_EMPTY_ROWS => {
                // Floats have a thousand powers of two on each side of zero.
                let [first, last] = [first, last]
                    .map(|bound| if bound.abs() == f64::MIN_POSITIVE { 0.0 } else { bound });
                rows.push(line(first, last, 0));
            }
            ref few => rows.extend(few.iter().map(|&bound| line(bound, bound, 0))),
        }
    }
    table::put(out, "", 3, &rows);
}
