//! The part of an event that says where its hits come from.

use super::cursor::{Cursor, Parsed};
use super::event::{Access, Function, Location, Source, Step, Variable, Watchpoint};
use super::suffix::is_modifier;

const MAX_STEPS: usize = 64;

fn in_identifier(c: char) -> bool {
    c.is_alphanumeric() || "_$".contains(c)
}

fn in_event_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.*?[]!".contains(c)
}

pub(super) fn source(cursor: &mut Cursor) -> Parsed<Source> {
    let first = cursor.word("an event, such as sched:sched_switch or cycles", in_event_name)?;
    let before_colon = *cursor;
    if !cursor.eat(":") {
        return Ok(Source::Counter(first.to_owned()));
    }
    Ok(match first {
        "mem" => Source::Watchpoint(watchpoint(cursor)?),
        "uprobe" | "uretprobe" => {
            let path = path(cursor, "`:` and a function, as in uprobe:PATH:SYMBOL")?;
            Source::Uprobe { path, function: function(cursor)?, is_return: first == "uretprobe" }
        }
        "kprobe" | "kretprobe" => {
            Source::Kprobe { function: function(cursor)?, is_return: first == "kretprobe" }
        }
        "usdt" => {
            let path = path(cursor, "`:` and a provider, as in usdt:PATH:PROVIDER:NAME")?;
            let provider = cursor.word("a provider", in_event_name)?.to_owned();
            cursor.expect(":", "`:` and a probe's name, as in usdt:PATH:PROVIDER:NAME")?;
            let name = cursor.word("a probe's name", in_event_name)?.to_owned();
            Source::Usdt { path, provider, name }
        }
        _ => {
            let name = cursor.word("a tracepoint's name or a modifier", in_event_name)?;
            // No tracepoint has a name this short, so `cycles:z` is a mistyped modifier.
            let is_short = name.len() <= 2 && name.chars().all(char::is_alphabetic);
            if is_short || name.chars().all(is_modifier) {
                *cursor = before_colon;
                return Ok(Source::Counter(first.to_owned()));
            }
            Source::Tracepoint { system: first.to_owned(), name: name.to_owned() }
        }
    })
}

fn path(cursor: &mut Cursor, what_follows: &str) -> Parsed<String> {
    let path = cursor.quoted_or_word("a file's path", |c| !":,".contains(c) && !c.is_control())?;
    cursor.expect(":", what_follows)?;
    Ok(path.to_owned())
}

fn function(cursor: &mut Cursor) -> Parsed<Function> {
    let symbol = cursor.symbol("a function's name", |c| in_identifier(c) || ".@".contains(c))?;
    let offset = if cursor.eat("+") { cursor.number("an offset")? } else { 0 };
    Ok(Function { symbol: symbol.to_owned(), offset })
}

fn watchpoint(cursor: &mut Cursor) -> Parsed<Watchpoint> {
    let starts_with_digit = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
    let location = if starts_with_digit(cursor.rest()) {
        Location::Address(cursor.number("an address")?)
    } else {
        Location::Variable(variable(cursor)?)
    };
    let mut len = None;
    if cursor.rest().strip_prefix('/').is_some_and(starts_with_digit) {
        cursor.eat("/");
        let start = cursor.at;
        len = Some(cursor.number("a length")?);
        if len == Some(0) {
            return Err(cursor.error_since(start, "a watch covers at least one byte"));
        }
    }
    Ok(Watchpoint { location, len, access: access(cursor)? })
}

fn variable(cursor: &mut Cursor) -> Parsed<Variable> {
    let start = cursor.at;
    let name = cursor.symbol("an address or a variable's name", in_identifier)?.to_owned();
    let mut path = Vec::new();
    loop {
        path.push(if cursor.eat(".") {
            Step::Member(cursor.word("a member's name", in_identifier)?.to_owned())
        } else if cursor.eat("->") {
            Step::Arrow(cursor.word("a member's name", in_identifier)?.to_owned())
        } else if cursor.eat("[") {
            let index = cursor.number("an index")?;
            cursor.expect("]", "`]`")?;
            Step::Index(index)
        } else {
            break;
        });
        if path.len() > MAX_STEPS {
            return Err(cursor.error_since(start, format!("a path has at most {MAX_STEPS} steps")));
        }
    }
    let mut module = None;
    if cursor.eat("@") {
        // After a bare file name, a slash starts the length or the terms.
        let ends = if cursor.rest().starts_with(['/', '.']) { ":,}" } else { ":,}/" };
        let keep = |c: char| !ends.contains(c) && !c.is_whitespace() && !c.is_control();
        module = Some(cursor.quoted_or_word("a library's name or `kernel`", keep)?.to_owned());
    }
    Ok(Variable { name, path, module })
}

/// Leaves any modifiers that follow the access letters, as in `:wu`.
fn access(cursor: &mut Cursor) -> Parsed<Access> {
    let Some(after_colon) = cursor.rest().strip_prefix(':') else { return Ok(Access::ReadWrite) };
    if after_colon.starts_with(is_modifier) {
        return Ok(Access::ReadWrite);
    }
    cursor.eat(":");
    let start = cursor.at;
    match cursor.word("an access: w, rw, r or x", |c| "rwx".contains(c))? {
        "r" => Ok(Access::Read),
        "w" => Ok(Access::Write),
        "rw" | "wr" => Ok(Access::ReadWrite),
        "x" => Ok(Access::Execute),
        _ => Err(cursor.error_since(start, "an access is one of w, rw, r and x")),
    }
}
