//! The one parser of event lists, in perf's syntax. `docs/events.md` gives the grammar.

mod cursor;
pub mod event;
pub mod scope;
mod source;
mod suffix;
#[cfg(test)]
mod tests;

pub use cursor::SpecError;
use cursor::{Parsed, SpecCursor};

use self::event::{EventSpec, GroupRole, Modifiers};

/// Bad usage that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// The most that one argument of a command can hold.
const MAX_LENGTH: usize = 128 << 10;

/// Parses the argument of one `-e`.
pub fn parse(input: &str) -> Result<Vec<EventSpec>, SpecError> {
    let cursor = &mut SpecCursor::new(input);
    if input.len() > MAX_LENGTH {
        return Err(cursor.error(0..0, "an event list can be at most 128 KiB long"));
    }
    let mut events = Vec::new();
    loop {
        cursor.skip_space();
        if cursor.eat("{") {
            events.extend(group(cursor)?);
        } else {
            events.push(event(cursor, GroupRole::Alone)?);
        }
        cursor.skip_space();
        if cursor.rest().is_empty() {
            return Ok(events);
        }
        cursor.expect(",", "a comma or the end of the event")?;
    }
}

fn group(cursor: &mut SpecCursor) -> Parsed<Vec<EventSpec>> {
    let mut members = Vec::new();
    loop {
        cursor.skip_space();
        let grouping = if members.is_empty() { GroupRole::Leader } else { GroupRole::Member };
        members.push(event(cursor, grouping)?);
        cursor.skip_space();
        if cursor.eat("}") {
            break;
        }
        cursor.expect(",", "a comma or the `}` that closes the group")?;
    }
    if cursor.eat(":") {
        let letters = *cursor;
        for member in &mut members {
            *cursor = letters;
            suffix::modifiers(cursor, &mut member.modifiers)?;
        }
    }
    Ok(members)
}

fn event(cursor: &mut SpecCursor, grouping: GroupRole) -> Parsed<EventSpec> {
    let start = cursor.at;
    let mut event = EventSpec {
        text: String::new(),
        source: source::source(cursor)?,
        modifiers: Modifiers::default(),
        name: None,
        call_graph: None,
        rate: None,
        terms: Vec::new(),
        grouping,
    };
    suffix::suffixes(cursor, &mut event)?;
    event.text = cursor.since(start).to_owned();
    Ok(event)
}
