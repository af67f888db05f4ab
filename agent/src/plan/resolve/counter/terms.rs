//! A PMU's terms, turned into the `config` words by its sysfs formats.

use tripline_stream::suggest;

use super::{Counter, Error};
use crate::host::kernel::pmu::{Pmu, TermFormat};
use crate::spec::event::{EventTerm, parse_number};

/// Applies the terms to a counter. Named events go first, so that the user's own terms win.
pub(super) fn apply(pmu: &Pmu, terms: &[EventTerm], counter: &mut Counter) -> Result<(), Error> {
    let mut settings = Vec::new();
    for EventTerm { key, value } in terms {
        // `event=NAME` is perf's other spelling of a named event.
        let name =
            value.as_ref().filter(|value| key == "event" && !value.contains('/')).unwrap_or(key);
        let alias = pmu.alias(name).filter(|_| value.is_none() || name != key);
        let Some(alias) = alias else {
            settings.push((key, value));
            continue;
        };
        if let Some(first) = counter.request.symbol.replace(name.clone()) {
            return Err(Error::TwoEvents(first, name.clone()));
        }
        for setting in alias.terms.split(',') {
            match setting.trim().split_once('=').unwrap_or((setting.trim(), "1")) {
                // In sysfs, `?` marks a term whose value the user must give.
                (key, "?") if terms.iter().any(|term| term.key == key) => {}
                (key, "?") => return Err(Error::NeedsTerm(name.clone(), key.into())),
                ("period" | "name", _) => {}
                (key, value) => set(pmu, key, value, counter)?,
            }
        }
        (counter.unit, counter.scale) = (alias.unit, alias.scale);
        counter.is_snapshot = alias.is_snapshot;
    }
    for (key, value) in settings {
        match (super::raw_config(key), value) {
            (Some(config), None) => counter.request.attr.config = config,
            _ => set(pmu, key, value.as_deref().unwrap_or("1"), counter)?,
        }
    }
    Ok(())
}

fn set(pmu: &Pmu, key: &str, value: &str, counter: &mut Counter) -> Result<(), Error> {
    let format = pmu.format(key).or_else(|| TermFormat::parse(key)).ok_or_else(|| {
        let terms = [vec!["config".to_owned()], pmu.format_names()].concat();
        let nearest = suggest::plausible(key, terms.iter().cloned().chain(pmu.alias_names()));
        Error::NoSuchTerm {
            pmu: pmu.name.clone(),
            term: key.into(),
            terms: terms.join(", "),
            nearest,
        }
    })?;
    let number = parse_number(value).filter(|&number| number <= format.max());
    let number = number.ok_or_else(|| Error::BadValue {
        term: key.into(),
        value: value.into(),
        max: format.max(),
    })?;
    let attr = &mut counter.request.attr;
    let word = match format.word {
        0 => &mut attr.config,
        1 => &mut attr.config1,
        2 => &mut attr.config2,
        3 => &mut attr.config3,
        _ => &mut attr.config4,
    };
    *word = format.deposit(*word, number);
    Ok(())
}
