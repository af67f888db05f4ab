//! The configuration file. `docs/configuration.md` describes it.

mod outputs;
mod sandbox;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Command, value_parser};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use tripline_stream::filter::Expression;

pub use self::outputs::{FileOptions, OtlpOptions, Outputs};
use self::sandbox::Sandbox;
use self::table::{CommandLine, Fault, TomlValue, as_table, check_keys, fault, items};
use crate::options::{AnalysisArgs, CaptureArgs, FlightArgs};
use crate::spec;
use crate::spec::event::EventSpec;

const MAX_FILE_LEN: u64 = 1 << 20;
const MAX_CAPTURES: usize = 256;
const MAX_NAME_LEN: usize = 64;

pub struct Config {
    /// Where `/metrics` and `/healthz` are served.
    pub listen: Option<SocketAddr>,
    pub captures: BTreeMap<String, CaptureConfig>,
}

#[derive(Clone)]
pub struct CaptureConfig {
    pub options: CaptureOptions,
    pub outputs: Outputs,
    /// Two captures have the same identity if one can go on running as the other.
    pub identity: Vec<String>,
    /// How many of the file's captures have an output, and so share the memory for rings.
    pub streams: usize,
}

/// The options of `trace` and `record`, and the few that only metrics need.
#[derive(Clone, Args)]
pub struct CaptureOptions {
    #[command(flatten)]
    pub capture: CaptureArgs,
    #[command(flatten)]
    pub analysis: AnalysisArgs,
    #[command(flatten)]
    pub flight: FlightArgs,
    #[arg(long, value_parser = spec::parse)]
    pub counter: Vec<EventList>,
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000), default_value_t = 1000)]
    pub max_series: u32,
}

/// This is an alias because clap would take a `Vec` in a `Vec` for groups of values.
type EventList = Vec<EventSpec>;

#[derive(Args)]
struct Metrics {
    #[arg(long, value_parser = address, default_value = "9474")]
    listen: Listen,
}

type Listen = Option<SocketAddr>;

fn address(text: &str) -> Result<Listen, &'static str> {
    let text = text.to_ascii_lowercase();
    match (&*text, text.strip_prefix("localhost:").unwrap_or(&text).parse::<u16>()) {
        ("off", _) => Ok(None),
        (text, _) if text.starts_with(':') => {
            Err("name the address too: localhost:9474 for this host, or 0.0.0.0:9474 for everyone")
        }
        (_, Ok(port)) => Ok(Some(([127, 0, 0, 1], port).into())),
        (text, _) => (text.parse().map(Some)).map_err(
            |_| "expected a port on loopback, an address such as 10.0.0.5:9474 or [::]:9474, or \"off\"",
        ),
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let (mut text, name) = (String::new(), path.display());
        (File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_string(&mut text)))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(text.len() as u64 <= MAX_FILE_LEN, "{name} is larger than 1 MiB");
        Self::parse(&text).map_err(|error| anyhow!("{name}:{error}"))
    }

    /// Loads the file for `--check`, and also finds what only the start of the service would. If
    /// this is the unit's file, the process moves to the unit's directory, so that relative paths
    /// mean the same.
    pub fn load_to_check(path: &Path) -> Result<Self> {
        let config = Self::load(path)?;
        if let Some(address) = config.listen {
            // The port itself may be the running service's.
            UdpSocket::bind((address.ip(), 0))
                .with_context(|| format!("cannot listen on {address}"))?;
        }
        let Some(unit) = Sandbox::installed() else { return Ok(config) };
        let objections = unit.objections(&config);
        if unit.reads(&std::path::absolute(path)?) {
            ensure!(objections.is_empty(), objections.join("\n"));
            std::env::set_current_dir(unit.working_directory())?;
        }
        objections.iter().for_each(|objection| log::warn!("{objection}"));
        Ok(config)
    }

    /// An error starts with its line and column.
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        let file = DeTable::parse(text).map_err(|error| Fault {
            at: error.span().unwrap_or_default(),
            message: error.message().into(),
        });
        file.and_then(|file| Self::read(file.get_ref())).map_err(|Fault { at, message }| {
            let before = &text[..text.floor_char_boundary(at.start)];
            let column = before.chars().rev().take_while(|&symbol| symbol != '\n').count() + 1;
            format!("{}:{column}: {message}", before.matches('\n').count() + 1)
        })
    }

    fn read(file: &DeTable) -> Result<Self, Fault> {
        check_keys(file, &[&["metrics", "capture"], &outputs::KINDS[..]].concat())?;
        outputs::check_defaults(file)?;
        let none = DeTable::new();
        let section = |key| match file.get(key) {
            Some(value) => Ok(Spanned::new(value.span(), as_table(key, value)?)),
            None => Ok(Spanned::new(0..0, &none)),
        };
        let metrics = Metrics::augment_args(Command::new("metrics"));
        let Metrics { listen } = CommandLine::new(metrics, section("metrics")?, &[])?.parse()?;

        let (mut captures, tables) = (BTreeMap::new(), section("capture")?);
        for (name, value) in *tables.get_ref() {
            let is_plain =
                |symbol: char| symbol.is_ascii_alphanumeric() || symbol == '-' || symbol == '_';
            let text = name.get_ref();
            if text.is_empty() || text.len() > MAX_NAME_LEN || !text.chars().all(is_plain) {
                let rule =
                    format!("a capture's name is up to {MAX_NAME_LEN} letters, digits, - and _");
                return Err(fault(name, rule));
            } else if captures.len() == MAX_CAPTURES {
                return Err(fault(name, format!("there can be at most {MAX_CAPTURES} captures")));
            }
            let table = value.get_ref().as_table();
            let table =
                table.ok_or_else(|| fault(name, "give the capture a name: [capture.NAME]"))?;
            let capture = CaptureConfig::read(Spanned::new(value.span(), table), file)?;
            if listen.is_none() && capture.outputs.is_empty() {
                return Err(fault(name, "this capture has no output, and metrics are off"));
            }
            captures.insert(text.to_string(), capture);
        }
        // This is more likely a file that is half written than a wish to stop everything.
        if captures.is_empty() {
            return Err(fault(&tables, "there is no [capture.NAME] table"));
        }
        let streams = captures.values().filter(|capture| !capture.outputs.is_empty()).count();
        captures.values_mut().for_each(|capture| capture.streams = streams);
        Ok(Self { listen, captures })
    }
}

fn capture_command() -> Command {
    let expression = |text: &str| Expression::parse(text).map(|_| text.to_owned());
    CaptureOptions::augment_args(Command::new("capture"))
        .mut_arg("filter", |arg| arg.value_parser(expression))
        .mut_arg("trigger", |arg| arg.value_parser(expression))
        // That a host lacks the cgroup is no fault of the file's.
        .mut_arg("cgroup", |arg| arg.value_parser(value_parser!(PathBuf)))
        .mut_arg("with", |arg| arg.ignore_case(true))
        .mut_arg("snapshots", |arg| arg.default_value("10000"))
}

impl CaptureConfig {
    fn read(table: Spanned<&DeTable>, file: &DeTable) -> Result<Self, Fault> {
        let keys = *table.get_ref();
        if let Some(trigger) = keys.get("trigger") {
            let example = r#"event = { event = "...", trigger = "..." }"#;
            return Err(fault(trigger, format!("a trigger belongs to its event: {example}")));
        }
        check_scope(keys)?;
        check_paths(keys)?;
        // The events come last, so that the capture's own filters precede them all.
        let apart = [&["event"], &outputs::KINDS[..]].concat();
        let mut line = CommandLine::new(capture_command(), table.clone(), &apart)?;
        for event in keys.get("event").map_or(Ok(&[][..]), |events| items("event", events))? {
            push_event(&mut line, event)?;
        }
        let mut options: CaptureOptions = line.parse()?;
        let CaptureOptions { capture, analysis, flight, counter, .. } = &mut options;
        let prepared = analysis.add_span_events(&mut capture.events);
        (prepared.and_then(|()| flight.add_events(capture)))
            .map_err(|error| fault(&table, format!("{error:#}")))?;
        if capture.events.selections.is_empty() && capture.path.is_empty() && counter.is_empty() {
            return Err(fault(
                &table,
                "a capture needs an `event`, a `span`, a `path` or a `counter`",
            ));
        }

        let is_lasting = |word: &&String| !word.starts_with("--queue-debug");
        let mut identity = line.words().filter(is_lasting).cloned().collect();
        let outputs = Outputs::read(table, file, flight.limits().is_some(), &mut identity)?;
        Ok(Self { options, outputs, identity, streams: 0 })
    }
}

/// With no scope a capture has the whole machine, which is the opposite of `all-cpus = false`.
fn check_scope(keys: &DeTable) -> Result<(), Fault> {
    let has_scope =
        ["unit", "cgroup", "pid", "tid", "cpu"].iter().any(|&key| keys.contains_key(key));
    match keys.get("all-cpus") {
        Some(value) if !has_scope && matches!(value.get_ref(), DeValue::Boolean(false)) => {
            Err(fault(value, "name a scope instead: `unit`, `cgroup`, `pid` or `tid`"))
        }
        _ => Ok(()),
    }
}

/// A file could have such a name, but a slip is likelier, and would match nothing in silence.
fn check_paths(keys: &DeTable) -> Result<(), Fault> {
    for path in keys.get("path").map_or(Ok(&[][..]), |paths| items("path", paths))? {
        let text = path.get_ref().as_str().unwrap_or_default();
        if text.split(',').skip(1).any(|part| part.trim_start().starts_with('/'))
            && !text.contains('{')
        {
            return Err(fault(path, "put several paths in an array; ? matches a comma in a name"));
        } else if text.trim() != text && !text.trim().is_empty() {
            return Err(fault(
                path,
                "this path starts or ends with a space; ? matches one in a name",
            ));
        }
    }
    Ok(())
}

/// Adds an event, which stands alone or in a table with the options that follow its `-e`.
fn push_event(line: &mut CommandLine, value: &TomlValue) -> Result<(), Fault> {
    const KEYS: [&str; 3] = ["event", "filter", "trigger"];
    let Some(table) = value.get_ref().as_table() else { return line.push("event", value) };
    check_keys(table, &KEYS)?;
    let events = table.get("event").ok_or_else(|| fault(value, "this table needs an `event`"))?;
    for event in items("event", events)? {
        line.push("event", event)?;
        for key in &KEYS[1..] {
            table.get(*key).map_or(Ok(()), |expressions| line.push(key, expressions))?;
        }
    }
    Ok(())
}
