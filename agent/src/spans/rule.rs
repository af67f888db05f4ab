//! From a `--span` to the events of a catalog that it pairs.

use globset::Glob;

use super::Error;
use super::spec::{End, Form, Spec, marks};
use crate::decode::Key;
use crate::model::catalog::{Catalog, EventKind, EventType};
use crate::model::task_field::TaskField;

/// One pair of events.
#[derive(Debug)]
pub struct Rule {
    pub name: String,
    pub start: Side,
    pub end: Side,
    /// Whether it is a system call or a function, during which its thread may change CPU.
    pub is_call: bool,
    /// Whether a start inside another is a recursive call, rather than a new beginning.
    pub nests: bool,
}

#[derive(Debug)]
pub struct Side {
    pub event: u16,
    /// Empty for the thread.
    pub keys: Vec<Key>,
}

/// At least one.
pub fn bind(spec: &Spec, catalog: &Catalog) -> Result<Vec<Rule>, Error> {
    let rules = match &spec.form {
        Form::Between(start, end) => vec![between(spec, start, end, catalog)?],
        Form::Stem { system, stem } => by_stem(system, stem, catalog)?,
        Form::Call => call(&spec.text, catalog).into_iter().collect(),
    };
    if rules.is_empty() { Err(Error::NoPair(spec.text.clone())) } else { Ok(rules) }
}

fn numbered(catalog: &Catalog) -> impl Iterator<Item = (u16, &EventType)> {
    (0..).zip(&catalog.events)
}

/// By its name in the output, or as the tracepoint that it is.
fn find<'a>(name: &str, catalog: &'a Catalog) -> Option<(u16, &'a EventType)> {
    numbered(catalog).find(|(_, it)| it.name == name).or_else(|| {
        let (system, name) = name.split_once(':')?;
        numbered(catalog).find(|(_, it)| {
            it.kind.tracepoint().is_some_and(|it| it.system == system && it.name == name)
        })
    })
}

fn between(spec: &Spec, start: &End, end: &End, catalog: &Catalog) -> Result<Rule, Error> {
    let keyed = !(start.keys.is_empty() && end.keys.is_empty());
    let side = |side: &End| {
        let (number, event) =
            find(&side.event, catalog).ok_or_else(|| Error::NoEvent(side.event.clone()))?;
        let key = |name: &String| {
            Key::named(name, event).ok_or_else(|| Error::NoKey {
                event: event.name.clone(),
                key: name.clone(),
                known: event.fields.iter().map(|it| format!("{}, ", it.name)).collect::<String>()
                    + TaskField::NAMES,
            })
        };
        let keys = match &side.keys[..] {
            [] if keyed => vec![Key::Task(TaskField::Tid)],
            names => names.iter().map(key).collect::<Result<_, _>>()?,
        };
        Ok::<_, Error>(Side { event: number, keys })
    };
    let (start, end) = (side(start)?, side(end)?);
    if start.keys.iter().zip(&end.keys).any(|(one, other)| one.is_number() != other.is_number()) {
        return Err(Error::KeyType(spec.text.clone()));
    }
    Ok(Rule { name: spec.text.clone(), start, end, is_call: false, nests: false })
}

fn by_stem(system: &str, stem: &str, catalog: &Catalog) -> Result<Vec<Rule>, Error> {
    let (systems, stems) =
        (Glob::new(system)?.compile_matcher(), Glob::new(stem)?.compile_matcher());
    let rule = |(start, event): (u16, &EventType)| {
        let entry = event.kind.tracepoint().filter(|it| systems.is_match(&it.system))?;
        let [(before, after), (exit_before, exit_after)] = marks(&entry.system);
        let stem = entry.name.strip_prefix(before)?.strip_suffix(after)?;
        stems.is_match(stem).then_some(())?;
        let (end, _) = find(&format!("{}:{exit_before}{stem}{exit_after}", entry.system), catalog)?;
        let is_call = entry.system.ends_with("syscalls");
        Some(Rule { is_call, ..on_one_thread(format!("{}:{stem}", entry.system), start, end) })
    };
    Ok(numbered(catalog).filter_map(rule).collect())
}

fn call(name: &str, catalog: &Catalog) -> Option<Rule> {
    // A recording's probe may have been typed with terms.
    let with_terms = format!("{name}/");
    let (start, entry) = find(name, catalog)
        .or_else(|| numbered(catalog).find(|(_, it)| it.name.starts_with(&with_terms)))?;
    let EventKind::Probe { function, .. } = &entry.kind else { return None };
    let (end, _) = numbered(catalog).find(|(_, it)| {
        matches!(&it.kind, EventKind::Probe { function: of, is_return: true, .. } if of == function)
    })?;
    Some(Rule { is_call: true, nests: true, ..on_one_thread(entry.name.clone(), start, end) })
}

fn on_one_thread(name: String, start: u16, end: u16) -> Rule {
    let side = |event| Side { event, keys: Vec::new() };
    Rule { name, start: side(start), end: side(end), is_call: false, nests: false }
}
