//! From a `--span` to the events of a catalog that it pairs.

use globset::Glob;

use super::Error;
use super::rule::{Kind, Rule, Selecting, Side, SubjectFields};
use super::spec::{Form, Spec, SpecEnd, marks};
use crate::decode::Key;
use crate::model::catalog::{Catalog, EventKind, EventType, Field, Place, Type};
use crate::model::synthetic;
use crate::model::synthetic::Synthetic;
use crate::model::task_field::TaskField;

/// Returns at least one rule.
pub fn bind(spec: &Spec, catalog: &Catalog) -> Result<Vec<Rule>, Error> {
    let rules = match &spec.form {
        Form::Between(start, end) => vec![between(spec, start, end, catalog)?],
        Form::Stem { .. } if spec.is_synthetic() => {
            let rule = of_synthetic(&spec.events()[0], catalog);
            vec![rule.ok_or_else(|| Error::NotRecorded(spec.text.clone()))?]
        }
        Form::Stem { system, stem } => by_stem(system, stem, catalog)?,
        Form::Call => call(&spec.text, catalog).into_iter().collect(),
    };
    if rules.is_empty() { Err(Error::NoPair(spec.text.clone())) } else { Ok(rules) }
}

/// Every pair of a catalog's events that pairs by itself.
pub fn implied(catalog: &Catalog) -> Vec<Rule> {
    let mut rules = by_stem("*", "*", catalog).unwrap_or_default();
    for event in &catalog.events {
        rules.extend(match event.kind {
            EventKind::Probe { is_return: false, .. } => call(&event.name, catalog),
            EventKind::Synthetic => of_synthetic(&event.name, catalog),
            _ => None,
        });
    }
    rules
}

fn numbered(catalog: &Catalog) -> impl Iterator<Item = (u16, &EventType)> {
    (0..).zip(&catalog.events)
}

/// Finds an event by its name in the output, or as the tracepoint that it is.
pub fn find<'a>(name: &str, catalog: &'a Catalog) -> Option<(u16, &'a EventType)> {
    numbered(catalog).find(|(_, it)| it.name == name).or_else(|| {
        let (system, name) = name.split_once(':')?;
        numbered(catalog).find(|(_, candidate)| {
            candidate
                .kind
                .tracepoint()
                .is_some_and(|tracepoint| tracepoint.system == system && tracepoint.name == name)
        })
    })
}

fn between(spec: &Spec, start: &SpecEnd, end: &SpecEnd, catalog: &Catalog) -> Result<Rule, Error> {
    let keyed = !(start.keys.is_empty() && end.keys.is_empty());
    let side = |side: &SpecEnd| {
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
        Ok::<_, Error>((Side { event: number, keys }, event))
    };
    let ((start, first), (end, last)) = (side(start)?, side(end)?);
    if start.keys.iter().zip(&end.keys).any(|(one, other)| one.is_number() != other.is_number()) {
        return Err(Error::KeyType(spec.text.clone()));
    }
    let stays_in_scope = !keyed || names_its_task(&start, first) && names_its_task(&end, last);
    let mut rule = Rule {
        subject: subject(&start, first),
        ..new_rule(spec.text.clone(), Kind::Between, start, end)
    };
    // A descriptor or an address in another process's call means something else.
    rule.ends_anywhere =
        !stays_in_scope && last.is_of_kernel() && rule.selecting() != Selecting::Hits;
    Ok(rule)
}

fn subject(side: &Side, event: &EventType) -> Option<SubjectFields> {
    let subject = event.subject()?;
    let is_key = |key: &Key| matches!(key, Key::Field(_, field) if field == subject.tid);
    let (tid, comm) = (subject.tid.clone(), subject.comm.cloned());
    side.keys.iter().any(is_key).then_some(SubjectFields { tid, comm })
}

/// Whether a key is the id of a task that puts the hit in scope.
fn names_its_task(side: &Side, event: &EventType) -> bool {
    let is_current = |key: &Key| match key {
        Key::Task(field) => matches!(field, TaskField::Tid | TaskField::Pid),
        Key::Field(_, field) => field.name == "prev_pid",
    };
    side.keys.iter().any(is_current) || subject(side, event).is_some()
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
        let kind = match stem {
            _ if !entry.system.ends_with("syscalls") => Kind::Section,
            "execve" | "execveat" => Kind::Exec,
            // `restore_sigcontext` erases the number by which the last would be known at its exit.
            "exit" | "exit_group" | "rt_sigreturn" => Kind::Final,
            _ => Kind::Syscall,
        };
        let side = |event| Side { event, keys: Vec::new() };
        Some(new_rule(format!("{}:{stem}", entry.system), kind, side(start), side(end)))
    };
    Ok(numbered(catalog).filter_map(rule).collect())
}

fn of_synthetic(entry: &str, catalog: &Catalog) -> Option<Rule> {
    let name = Synthetic::named(entry)?.name().strip_suffix("_entry")?;
    let side = |name: &str| {
        let (number, event) = find(name, catalog)?;
        Some(Side { event: number, keys: Vec::from_iter(Key::named(synthetic::REQUEST, event)) })
    };
    Some(new_rule(name.into(), Kind::Synthetic, side(entry)?, side(&format!("{name}_exit"))?))
}

fn call(name: &str, catalog: &Catalog) -> Option<Rule> {
    // A recording's probe may have been typed with terms.
    let with_terms = format!("{name}/");
    let (start, entry) = find(name, catalog)
        .or_else(|| numbered(catalog).find(|(_, it)| it.name.starts_with(&with_terms)))?;
    let EventKind::Probe { function, frame: at_entry, .. } = &entry.kind else { return None };
    let (end, at_return) = numbered(catalog).find_map(|(number, event)| match &event.kind {
        EventKind::Probe { function: other, is_return: true, frame } if other == function => {
            Some((number, *frame))
        }
        _ => None,
    })?;
    // A fiber may return on another thread than the one that made the call.
    let by_frame = |offset| {
        let (place, ty) = (Place::Fixed { offset, size: 8 }, Type::Pointer);
        vec![Key::Task(TaskField::Pid), Key::Field(0, Field { name: "frame".into(), place, ty })]
    };
    let (kind, [first, last]) = match at_entry.zip(at_return) {
        Some((first, last)) => (Kind::Function, [first, last].map(by_frame)),
        None => (Kind::NestedFunction, Default::default()),
    };
    let (start, end) = (Side { event: start, keys: first }, Side { event: end, keys: last });
    Some(new_rule(entry.name.clone(), kind, start, end))
}

fn new_rule(name: String, kind: Kind, start: Side, end: Side) -> Rule {
    Rule { name, start, end, kind, subject: None, ends_anywhere: false }
}
