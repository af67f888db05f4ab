//! `tripline doctor`

mod capabilities;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::output;
use super::output::AnswerFormat;
use crate::diagnose::error_chain;
use crate::host::kernel::pmu::Pmus;
use crate::host::process::launch::{Child, Inherited};
use crate::options::{EventArgs, ScopeArgs, Usage};
use crate::plan::resolve::watchpoint;
use crate::spec::event::{Rate, SourceSpec};
use crate::spec::scope::{Scope, Tasks};
use crate::stat::Counting;

const EXAMPLES: &str = "\
Examples:
  tripline doctor                               what works on this host
  tripline doctor -e cycles,mem:0x1001/8:w      whether these open together, and if not, why
  tripline doctor -e msr/tsc/ -F 99 -a          whether it can be sampled on every CPU
  tripline doctor -e mem:counter:w -p 4211 --format json";

/// Try what this host can do, and say how to fix what it cannot
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    events: EventArgs,
    /// Try sampling the counters among the events, this many times a second
    #[arg(short = 'F', long, value_name = "HZ", requires = "event")]
    freq: Option<u64>,
    /// Try sampling the counters among the events, once in this many counts
    #[arg(short = 'c', long, value_name = "PERIOD", requires = "event", conflicts_with = "freq")]
    count: Option<u64>,
    /// What to write
    #[arg(long, value_enum, default_value_t)]
    format: AnswerFormat,
    #[command(flatten)]
    scope: ScopeArgs,
}

#[derive(Default, Serialize)]
#[serde(tag = "type", rename = "check")]
struct Check {
    name: String,
    ok: bool,
    /// What depends on it.
    #[serde(skip_serializing_if = "str::is_empty")]
    needed_for: &'static str,
    /// For a kernel feature: whether it was found, and what Tripline does as a result.
    #[serde(skip_serializing_if = "Option::is_none")]
    found: Option<bool>,
    #[serde(skip_serializing_if = "str::is_empty")]
    path: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refused_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

impl Check {
    fn new(name: impl Into<String>, failure: Option<anyhow::Error>) -> Self {
        let check = Self { name: name.into(), ok: failure.is_none(), ..Default::default() };
        let Some(failure) = failure else { return check };
        if let Some(why) = error_chain::explain(&failure) {
            let [error, refused_by, cause, fix] =
                [why.error, why.refused_by, why.cause, why.fix].map(Some);
            return Self { error, refused_by, cause, fix, ..check };
        }
        let message = format!("{failure:#}");
        let (error, fix) = message.split_once("\n  fix: ").unzip();
        Self { error: Some(error.unwrap_or(&message).into()), fix: fix.map(Into::into), ..check }
    }

    fn text(&self) -> String {
        let verdict = match (self.found, self.ok) {
            (Some(true), _) => "has",
            (Some(false), _) => "lacks",
            (None, true) => "ok",
            (None, false) => "FAIL",
        };
        let mut text = format!("{verdict:6}{:24}{}{}", self.name, self.needed_for, self.path)
            .trim_end()
            .to_owned();
        let details = [
            ("error", &self.error),
            ("refused by", &self.refused_by),
            ("cause", &self.cause),
            ("fix", &self.fix),
        ];
        for (label, detail) in details {
            text.extend(detail.iter().map(|detail| {
                format!("\n        {label}: {}", detail.replace('\n', "\n        "))
            }));
        }
        text
    }
}

pub fn run(args: Args, inherited: &Inherited) -> Result<ExitCode> {
    let (format, has_events) = (args.format, !args.events.selections.is_empty());
    let has_scope = args.scope.launches() || !args.scope.scope(None).is_default;
    ensure!(has_events || !has_scope, Usage("a scope is for trying events in: give -e too".into()));
    let checks = if has_events { events(args, inherited)? } else { capabilities::check() };
    let mut text = String::new();
    for check in &checks {
        text += &if format == AnswerFormat::Json {
            serde_json::to_string(check)?
        } else {
            check.text()
        };
        text.push('\n');
    }
    output::print(text.as_bytes())?;
    Ok(u8::from(has_events && checks.iter().any(|check| !check.ok)).into())
}

/// Opens all the events at once. A command never gets past its entry point.
fn events(mut args: Args, inherited: &Inherited) -> Result<Vec<Check>> {
    let rate = args.freq.map(Rate::Frequency).or(args.count.map(Rate::Period));
    let mut names_a_variable = false;
    for event in args.events.selections.iter_mut().flat_map(|selection| &mut selection.events) {
        if event.source.takes_rate() {
            event.rate = event.rate.or(rate);
        } else if let SourceSpec::Watchpoint(watched) = &event.source {
            names_a_variable |= watchpoint::names_a_process_variable(watched);
        }
    }
    let mut command = args.scope.hold(inherited, true)?;
    let mut scope = Scope { inherit: false, ..args.scope.scope(command.as_ref()) };
    let needs_process = "a variable is in one process: give a command or -p";
    ensure!(!(scope.is_default && names_a_variable), Usage(needs_process.into()));
    let disposable = scope.is_default.then(Child::disposable).transpose()?;
    if let Some(child) = &disposable {
        (scope.tasks, scope.is_default) = (Tasks::Processes(vec![child.pid()]), false);
    }
    let mut counting = Counting::open(&args.events, &scope, &Pmus::host())?;
    if let Some(child) = command.as_mut().filter(|_| counting.has_variables()) {
        // Dropping the stopped command kills it.
        drop(counting.release(child, &scope, None)?);
    }
    drop(std::mem::take(&mut counting.counters));
    let rows = counting.rows.iter().enumerate();
    Ok(rows.map(|(index, row)| Check::new(&row.name, counting.failures.remove(&index))).collect())
}
