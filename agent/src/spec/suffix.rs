//! What may follow any event: `:modifiers` and `/terms/`.

use super::cursor::{Parsed, SpecCursor};
use super::event::{EventSpec, EventTerm, Modifiers, Rate, SourceSpec, parse_number};

const MAX_TERMS: usize = 64;

pub(super) fn suffixes(cursor: &mut SpecCursor, event: &mut EventSpec) -> Parsed<()> {
    optional_modifiers(cursor, &mut event.modifiers)?;
    if cursor.eat("/") {
        terms(cursor, event)?;
        optional_modifiers(cursor, &mut event.modifiers)?;
    }
    Ok(())
}

/// The colon may be left out after an access or after terms: `mem:x:wu`, `msr/tsc/u`.
fn optional_modifiers(cursor: &mut SpecCursor, into: &mut Modifiers) -> Parsed<()> {
    if cursor.eat(":") || cursor.rest().starts_with(char::is_alphabetic) {
        modifiers(cursor, into)?;
    }
    Ok(())
}

pub(super) fn modifiers(cursor: &mut SpecCursor, into: &mut Modifiers) -> Parsed<()> {
    let start = cursor.at;
    for (offset, letter) in cursor.word("a modifier: u or k", char::is_alphabetic)?.char_indices() {
        let span = start + offset..start + offset + letter.len_utf8();
        match letter {
            'u' => into.user = true,
            'k' => into.kernel = true,
            'h' => into.hypervisor = true,
            'G' => into.guest = true,
            'H' => into.host = true,
            'I' => into.non_idle = true,
            'D' => into.pinned = true,
            'e' => into.exclusive = true,
            'p' if into.precise < 3 => into.precise += 1,
            'p' => return Err(cursor.error(span, "`p` can be given at most three times")),
            _ => return Err(cursor.error(span, "the modifiers are u, k, h, G, H, I, D, e and p")),
        }
    }
    Ok(())
}

fn terms(cursor: &mut SpecCursor, event: &mut EventSpec) -> Parsed<()> {
    let mut seen = Vec::new();
    cursor.skip_space();
    while !cursor.eat("/") {
        if !seen.is_empty() {
            cursor.expect(",", "a comma or the `/` that closes the terms")?;
            cursor.skip_space();
        }
        let start = cursor.at;
        let key = cursor.word("a term", |c| c.is_ascii_alphanumeric() || "_-.".contains(c))?;
        if seen.contains(&key) {
            return Err(cursor.error_since(start, "this term is given twice"));
        } else if seen.len() == MAX_TERMS {
            return Err(cursor.error_since(start, format!("at most {MAX_TERMS} terms are allowed")));
        }
        seen.push(key);
        let value = term_value(cursor)?;
        apply(event, key, value).map_err(|message| cursor.error_since(start, message))?;
        cursor.skip_space();
    }
    Ok(())
}

fn term_value<'a>(cursor: &mut SpecCursor<'a>) -> Parsed<Option<&'a str>> {
    cursor.skip_space();
    if !cursor.eat("=") {
        return Ok(None);
    }
    cursor.skip_space();
    let keep = |c: char| !",/".contains(c) && !c.is_whitespace() && !c.is_control();
    cursor.quoted_or_word("a value", keep).map(Some)
}

fn apply(event: &mut EventSpec, key: &str, value: Option<&str>) -> Result<(), &'static str> {
    match key {
        "name" => event.name = Some(value.ok_or("give a name, as in name=slow")?.to_owned()),
        "call-graph" => {
            let mode = value.and_then(|mode| mode.parse().ok());
            event.call_graph = Some(mode.ok_or("call-graph is fp, dwarf or no")?);
        }
        "period" | "freq" if event.rate.is_some() => return Err("give period or freq, not both"),
        "period" | "freq" => {
            let number = value.and_then(parse_number).filter(|&number| number > 0);
            let rate = if key == "freq" { Rate::Frequency } else { Rate::Period };
            event.rate = Some(rate(number.ok_or("this term takes a number above zero")?));
        }
        _ if matches!(event.source, SourceSpec::Tracepoint { .. }) => {
            return Err("a tracepoint's terms are name and call-graph");
        }
        _ => event.terms.push(EventTerm { key: key.to_owned(), value: value.map(str::to_owned) }),
    }
    Ok(())
}
