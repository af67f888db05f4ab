//! Counts as a table, as separated values in perf's columns, or as JSON Lines.

use std::time::Duration;

use serde::Serialize;
use serde_json::Number;

use super::results::{CountLine, Figure, Mean};

#[derive(Clone, Debug, PartialEq)]
pub enum CountFormat {
    Table,
    Separated(String),
    Json,
}

/// Formats one line for each count. `interval` is the time since counting began, under `-I`.
pub fn lines(
    style: &CountFormat,
    lines: &[CountLine],
    interval: Option<Duration>,
    elapsed: Mean,
) -> String {
    let interval = interval.map(|since| since.as_secs_f64());
    let name_width = lines.iter().map(|line| line.row.name.chars().count()).max().unwrap_or(0);
    let unit_width = lines.iter().map(|line| line.row.unit.len()).fold(4, usize::max);
    let has_cpus = lines.iter().any(|line| line.cpu.is_some());
    let cpu = |line: &CountLine| {
        has_cpus.then(|| line.cpu.map_or(String::new(), |cpu| format!("CPU{cpu}")))
    };
    let render = |line| match style {
        CountFormat::Table => {
            let time = interval.map_or(String::new(), |seconds| format!("{seconds:16.9} "));
            let cpu = cpu(line).map_or(String::new(), |cpu| format!("{cpu:7}"));
            let (value, unit, name) = (with_commas(value(line)), &line.row.unit, &line.row.name);
            format!(
                "{time}{cpu}{value:>18} {unit:unit_width$} {name:name_width$}  {}",
                remarks(line)
            )
            .trim_end()
            .to_owned()
        }
        CountFormat::Separated(separator) => {
            let leading =
                interval.map(|seconds| format!("{seconds:.9}")).into_iter().chain(cpu(line));
            let quote = |cell: String| match cell.contains(separator.as_str()) || cell.contains('"')
            {
                true => format!("\"{}\"", cell.replace('"', "\"\"")),
                false => cell,
            };
            leading
                .chain(cells(line, elapsed.error().is_some()))
                .map(quote)
                .collect::<Vec<_>>()
                .join(separator)
        }
        CountFormat::Json => json(line, interval, elapsed),
    };
    lines.iter().map(|line| render(line) + "\n").collect()
}

/// Formats the end of a table. `cpu_time` is a launched command's, in user mode and in the kernel.
pub fn times(elapsed: Mean, cpu_time: Option<[Mean; 2]>) -> String {
    let mut text = match elapsed.error().zip(elapsed.spread()) {
        Some((error, spread)) => {
            format!(
                "\n{:18.9} +- {error:.9} seconds time elapsed  ( +- {spread:5.2}% )\n",
                elapsed.value
            )
        }
        None => format!("\n{:18.9} seconds time elapsed\n", elapsed.value),
    };
    if let Some([user, system]) = cpu_time {
        text += &format!("\n{:18.9} seconds user\n{:18.9} seconds sys\n", user.value, system.value);
    }
    text + "\n"
}

fn value(line: &CountLine) -> String {
    match line.count {
        Ok(count) if line.row.scale == 1.0 => format!("{:.0}", count.value),
        Ok(count) => format!("{:.2}", count.value * line.row.scale),
        Err(_) if line.row.refusal.is_some() => "<not supported>".into(),
        Err(_) => "<not counted>".into(),
    }
}

fn with_commas(mut number: String) -> String {
    let digits = number.find(|c: char| !c.is_ascii_digit()).unwrap_or(number.len());
    for at in (1..digits).rev().filter(|at| (digits - at).is_multiple_of(3)) {
        number.insert(at, ',');
    }
    number
}

fn remarks(line: &CountLine) -> String {
    let count = match line.count {
        Ok(count) => count,
        Err(reason) => return format!("# {reason}"),
    };
    let figure = match line.incomplete() {
        Some(reason) => Some(format!("# incomplete: {reason}")),
        None => {
            line.figure.as_ref().map(|Figure { value, unit }| format!("# {value:8.3} {unit:22}"))
        }
    };
    let spread = count.spread().map(|spread| format!("( +- {spread:5.2}% )"));
    let share = (line.share() < 100.0).then(|| format!("({:.2}%)", line.share()));
    [figure, spread, share].into_iter().flatten().collect::<Vec<_>>().join("  ")
}

fn cells(line: &CountLine, is_repeated: bool) -> Vec<String> {
    let mut cells = vec![value(line), line.row.unit.clone(), line.row.name.clone()];
    let spread = line.count.ok().and_then(|count| count.spread());
    cells.extend(is_repeated.then(|| format!("{:.2}%", spread.unwrap_or(0.0))));
    cells.extend([line.reading.running.to_string(), format!("{:.2}", line.share())]);
    cells.extend(match (&line.figure, line.count) {
        (_, Ok(_)) if let Some(reason) = line.incomplete() => {
            [String::new(), format!("incomplete: {reason}")]
        }
        (Some(Figure { value, unit }), _) => [format!("{value:.3}"), unit.to_string()],
        (None, count) => [String::new(), count.err().unwrap_or_default().to_owned()],
    });
    cells
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "count")]
struct JsonCount<'a> {
    event: &'a str,
    value: Option<Number>,
    enabled: u64,
    running: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    raw: Option<u64>,
    #[serde(skip_serializing_if = "str::is_empty")]
    unit: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu: Option<u32>,
    elapsed: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    interval: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    spread: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metric: Option<&'a Figure>,
}

fn json(line: &CountLine, interval: Option<f64>, elapsed: Mean) -> String {
    let count = line.count.ok();
    let number = |value: f64| {
        if value.fract() == 0.0 { Some((value as u64).into()) } else { Number::from_f64(value) }
    };
    let object = JsonCount {
        event: &line.row.name,
        value: count.and_then(|count| number(count.value * line.row.scale)),
        enabled: line.reading.enabled,
        running: line.reading.running,
        reason: line.count.err(),
        incomplete: line.incomplete(),
        raw: count.map(|_| line.reading.value),
        unit: &line.row.unit,
        cpu: line.cpu,
        elapsed: (elapsed.value * 1e9) as u64,
        interval,
        spread: count.and_then(|count| count.spread()),
        metric: line.figure.as_ref(),
    };
    serde_json::to_string(&object).expect("its keys are strings")
}
