//! `tripline list`: the events that this host offers.

use std::process::ExitCode;

use anyhow::{Result, bail};
use globset::{GlobBuilder, GlobMatcher};
use rustix::io::Errno;
use serde::Serialize;
use strum::IntoEnumIterator;
use tripline_stream::decode::put::Put;
use tripline_stream::model::catalog::{Field, Place, Type};
use tripline_stream::model::synthetic::{REQUEST, Synthetic};
use tripline_stream::perf_format::generic_events;
use tripline_stream::perf_format::generic_events::Generic;

use super::output;
use super::output::AnswerFormat;
use crate::host::kernel::pmu::Pmus;
use crate::host::kernel::tracefs::Tracefs;
use crate::options::Usage;
use crate::perf;
use crate::perf::{Request, abi};
use crate::plan::resolve::tracepoint;

const EXAMPLES: &str = "\
Examples:
  tripline list                                  everything
  tripline list 'sched:*'                        one system's tracepoints
  tripline list openat --fields                  names that contain a word, with their fields
  tripline list software                         one kind of event
  tripline list 'tcp:*' --fields --format json";

const NAME_WIDTH: usize = 50;

/// List the events that this host offers
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A glob, a part of a name, or a kind: tracepoint, span, software, hardware, cache, pmu-event, pmu
    #[arg(value_name = "GLOB")]
    pattern: Option<String>,
    /// Show each tracepoint's fields, which filters and spans can use
    #[arg(long)]
    fields: bool,
    /// What to write
    #[arg(long, value_enum, default_value = "text")]
    format: AnswerFormat,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::EnumString, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
enum Category {
    Hardware,
    Cache,
    Software,
    PmuEvent,
    Pmu,
    Tracepoint,
    Span,
}

#[derive(Serialize)]
struct ListedEvent {
    #[serde(rename = "type")]
    kind: Category,
    name: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    aliases: Vec<String>,
    /// What a PMU takes between its slashes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    terms: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fields: Option<Vec<ListedField>>,
}

#[derive(Serialize)]
struct ListedField {
    name: String,
    #[serde(rename = "type")]
    ty: String,
}

impl ListedField {
    fn of(field: Field) -> Self {
        Self { ty: type_name(&field), name: field.name }
    }
}

impl ListedEvent {
    fn new(kind: Category, name: String) -> Self {
        Self { kind, name, aliases: Vec::new(), terms: Vec::new(), fields: None }
    }
}

enum Pattern {
    Category(Category),
    /// A part of a name, in lower case.
    Part(String),
    Glob(GlobMatcher),
}

impl Pattern {
    fn parse(text: &str) -> Result<Self, globset::Error> {
        Ok(match text.parse() {
            Ok(kind) => Self::Category(kind),
            Err(_) if tracepoint::is_glob(text) => {
                Self::Glob(GlobBuilder::new(text).case_insensitive(true).build()?.compile_matcher())
            }
            Err(_) => Self::Part(text.to_lowercase()),
        })
    }

    fn matches(&self, entry: &ListedEvent) -> bool {
        let unqualified = entry.name.split_once(':').map(|(_, name)| name);
        let aliases = entry.aliases.iter().map(String::as_str);
        let mut names = [entry.name.as_str()].into_iter().chain(unqualified).chain(aliases);
        match self {
            Self::Category(kind) => entry.kind == *kind,
            Self::Part(part) => names.any(|name| name.to_lowercase().contains(part)),
            Self::Glob(glob) => names.any(|name| glob.is_match(name)),
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let typed = args.pattern.as_deref().unwrap_or_default().trim();
    let pattern = Pattern::parse(typed).map_err(|error| Usage(error.to_string()))?;
    let mut entries = counters(&pattern);
    // A glob is a list for `-e`, which a span has no place in.
    if !matches!(pattern, Pattern::Glob(_)) {
        entries.extend(spans(args.fields).filter(|entry| pattern.matches(entry)));
    }
    if !matches!(pattern, Pattern::Category(kind) if kind != Category::Tracepoint) {
        match Tracefs::find() {
            Ok(tracefs) => {
                entries.extend(tracepoints(&tracefs, &pattern, args.fields)?);
                if entries.is_empty()
                    && let Some(nearest) = tracepoint::nearest(&tracefs, typed)
                {
                    bail!("nothing matches {typed}; did you mean {nearest}?");
                }
            }
            Err(error) if entries.is_empty() => return Err(error.into()),
            Err(error) => log::warn!("tracepoints are left out: {error}"),
        }
    }
    if entries.is_empty() {
        bail!("this host offers no {typed} events; `tripline doctor` says why");
    }

    let mut out = Vec::new();
    for entry in &entries {
        match args.format {
            AnswerFormat::Text => put_text(&mut out, entry),
            AnswerFormat::Json => serde_json::to_writer(&mut out, entry)?,
        }
        out.push(b'\n');
    }
    output::print(&out)
}

/// The spans that Tripline makes its own events for, with the fields of both ends.
fn spans(with_fields: bool) -> impl Iterator<Item = ListedEvent> {
    let entry = move |start: Synthetic| {
        let name = start.name().strip_suffix("_entry")?;
        let (mut fields, end) =
            (start.event_type().fields, Synthetic::named(&format!("{name}_exit"))?);
        fields.extend(end.event_type().fields.into_iter().filter(|field| field.name != REQUEST));
        let fields = with_fields.then(|| fields.into_iter().map(ListedField::of).collect());
        Some(ListedEvent { fields, ..ListedEvent::new(Category::Span, name.into()) })
    };
    Synthetic::iter().filter_map(entry)
}

fn counters(pattern: &Pattern) -> Vec<ListedEvent> {
    let mut entries = Vec::new();
    for event in generic_events::all() {
        let kind = match event.type_ {
            abi::PERF_TYPE_HARDWARE => Category::Hardware,
            abi::PERF_TYPE_HW_CACHE => Category::Cache,
            _ => Category::Software,
        };
        let entry = ListedEvent {
            aliases: event.names[1..].into(),
            ..ListedEvent::new(kind, event.names[0].clone())
        };
        if pattern.matches(&entry) && (kind == Category::Software || is_offered(&event)) {
            entries.push(entry);
        }
    }
    for pmu in Pmus::host().all() {
        let itself = ListedEvent {
            terms: pmu.format_names(),
            ..ListedEvent::new(Category::Pmu, pmu.name.clone())
        };
        let named = pmu.alias_names().into_iter();
        let named = named
            .map(|alias| ListedEvent::new(Category::PmuEvent, format!("{}/{alias}/", pmu.name)));
        entries.extend([itself].into_iter().chain(named).filter(|entry| pattern.matches(entry)));
    }
    entries
}

/// A user who may open nothing still learns what the CPU would count.
fn is_offered(event: &Generic) -> bool {
    match perf::open(&Request::new(&event.names[0], event.type_, event.config)) {
        Ok(_) => true,
        Err(error) => {
            matches!(error.errno, Errno::ACCESS | Errno::PERM) && !Pmus::host().cores().is_empty()
        }
    }
}

fn tracepoints(
    tracefs: &Tracefs,
    pattern: &Pattern,
    with_fields: bool,
) -> Result<Vec<ListedEvent>> {
    let mut entries = Vec::new();
    for (system, name) in tracepoint::all(tracefs)? {
        let mut entry = ListedEvent::new(Category::Tracepoint, format!("{system}:{name}"));
        if pattern.matches(&entry) {
            if with_fields && let Some(found) = tracepoint::read(tracefs, &system, &name)? {
                entry.fields = Some(found.event.fields.into_iter().map(ListedField::of).collect());
            }
            entries.push(entry);
        }
    }
    Ok(entries)
}

fn type_name(field: &Field) -> String {
    let size = if let Place::Fixed { size, .. } = field.place { Some(size) } else { None };
    let integer = |signed, size: u16| format!("{}{}", if signed { 's' } else { 'u' }, 8 * size);
    match field.ty {
        Type::Int { signed } | Type::Enum { signed, .. } => integer(signed, size.unwrap_or(8)),
        Type::SyscallResult => "s64".into(),
        Type::Bool => "bool".into(),
        Type::Float => "float".into(),
        Type::Pointer => "pointer".into(),
        Type::Text => "string".into(),
        Type::CpuMask => "cpumask".into(),
        Type::Array { element_size, signed } => {
            let count = size.map(|size| (size / u16::from(element_size)).to_string());
            format!("{}[{}]", integer(signed, element_size.into()), count.unwrap_or_default())
        }
    }
}

fn put_text(out: &mut Vec<u8>, entry: &ListedEvent) {
    let start = out.len();
    out.put(entry.name.as_bytes());
    out.resize(out.len().max(start + NAME_WIDTH) + 1, b' ');
    out.put(<&str>::from(entry.kind).as_bytes());
    for (label, words) in [("also", &entry.aliases), ("terms:", &entry.terms)] {
        if !words.is_empty() {
            out.put_display(format_args!(" ({label} {})", words.join(", ")));
        }
    }
    for field in entry.fields.iter().flatten() {
        out.put_display(format_args!("\n    {:8} {}", field.ty, field.name));
    }
}
