//! Finds the symbol that someone means by a name.

use std::fmt;

use tripline_stream::suggest;

use crate::host::elf::symbols::{Symbol, SymbolKind, Symbols, demangle, demangle_signature};

const MAX_LISTED: usize = 20;

/// Names from a traced program, to be listed in a message.
#[derive(Debug, Default)]
pub struct Listed(pub Vec<String>);

impl fmt::Display for Listed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for line in self.0.iter().take(MAX_LISTED) {
            write!(f, "\n    {:.1000}", line.replace(char::is_control, "?"))?;
        }
        match self.0.len().saturating_sub(MAX_LISTED) {
            0 => Ok(()),
            more => write!(f, "\n    and {more} more"),
        }
    }
}

/// Returns the symbols at different addresses that `name` fits best.
///
/// It may be the linker's name, the source's with or without parameters, `FILE::NAME` for a
/// static, `::NAME` for a global, or failing those the end of a qualified name.
pub fn find(symbols: &Symbols, name: &str, fits: impl Fn(SymbolKind) -> bool) -> Vec<Symbol> {
    let wanted = without_spaces(name);
    // Demangling is slow, and a mangled name spells out the last part of the source's.
    let last_part = memchr::memmem::Finder::new(last_identifier(name));
    let candidates = (symbols.all.iter())
        .filter(|symbol| fits(symbol.kind) && last_part.find(symbols.name(symbol)).is_some());
    let rank = |symbol: &Symbol| {
        Some((is_partial(symbols, symbol, &wanted)?, symbols.is_superseded(symbol)))
    };
    let ranked: Vec<_> = candidates.filter_map(|symbol| Some((rank(symbol)?, *symbol))).collect();
    let best = ranked.iter().map(|&(rank, _)| rank).min();
    let mut found: Vec<_> = ranked
        .into_iter()
        .filter(|&(rank, _)| Some(rank) == best)
        .map(|(_, symbol)| symbol)
        .collect();
    found.sort_by_key(|it| it.address);
    found.dedup_by_key(|it| it.address);
    found
}

/// Whether the name fits only the end of the symbol's, or `None` if it does not fit at all.
fn is_partial(symbols: &Symbols, symbol: &Symbol, wanted: &str) -> Option<bool> {
    let linked = symbols.name(symbol);
    let (plain, is_in_function) = source_name(linked, symbol.kind)?;
    let scope = scope(symbols, symbol);
    let unscoped = wanted.strip_prefix(&format!("{}::", without_spaces(&scope)));
    let spellings = [demangle(&plain), demangle_signature(&plain)].map(|it| without_spaces(&it));
    let is_linked = |name: &str| linked == name.as_bytes();
    let is_whole =
        |name: &str| is_linked(name) || spellings.iter().any(|spelling| spelling == name);
    if is_linked(wanted) || !is_in_function && is_whole(wanted) || unscoped.is_some_and(is_whole) {
        return Some(false);
    }
    let end = format!("::{wanted}");
    (is_whole(wanted) || spellings.iter().any(|it| it.ends_with(&end))).then_some(true)
}

/// Undoes what compilers add to keep statics apart, and tells if it is a C function's static.
fn source_name(linked: &[u8], kind: SymbolKind) -> Option<(Vec<u8>, bool)> {
    let mut parts = linked.split(|&byte| byte == b'.');
    let first = parts.next()?;
    Some(match parts.next() {
        Some(b"lto_priv" | b"llvm") => (first.into(), false),
        // `foo.cold` and `foo.isra.0` are not `foo`: they start elsewhere or take other arguments.
        Some(_) if kind == SymbolKind::Function || first.starts_with(b"_Z") => {
            (linked.into(), false)
        }
        Some([b'0'..=b'9', ..]) => (first.into(), true),
        Some(variable) => ([first, b"::", variable].concat(), true),
        None => (first.into(), false),
    })
}

/// Returns the source file of a static, and nothing for a global.
fn scope(symbols: &Symbols, symbol: &Symbol) -> String {
    String::from_utf8_lossy(symbols.source(symbol).unwrap_or_default()).into_owned()
}

/// Returns a name that [`find`] takes to mean this symbol rather than its namesakes.
pub fn unambiguous(symbols: &Symbols, symbol: &Symbol) -> String {
    let linked = symbols.name(symbol);
    let (scope, name) = (scope(symbols, symbol), demangle_signature(linked));
    let has_namesake = symbols.all.iter().any(|other| {
        other.address != symbol.address
            && other.kind == symbol.kind
            && symbols.name(other) == linked
    });
    // Each instance of a generic Rust function has the same name in the source.
    let name = match find(symbols, &name, |kind| kind == symbol.kind).len() {
        2.. if !has_namesake => String::from_utf8_lossy(linked),
        _ => name,
    };
    if has_namesake { format!("{scope}::{name}") } else { name.into_owned() }
}

pub fn candidates<'a>(symbols: &'a Symbols, found: &'a [Symbol]) -> impl Iterator<Item = String> {
    found.iter().enumerate().map(|(index, symbol)| match index {
        ..MAX_LISTED => format!("\"{}\"", unambiguous(symbols, symbol)),
        _ => String::new(),
    })
}

/// The name most like one that was not found.
pub fn nearest(
    symbols: &Symbols,
    name: &str,
    fits: impl Fn(SymbolKind) -> bool,
) -> Option<(f64, String)> {
    let wanted = last_identifier(name);
    let start = memchr::memmem::Finder::new(&wanted.as_bytes()[..wanted.len().min(3)]);
    let names =
        symbols.all.iter().filter(|symbol| fits(symbol.kind)).map(|symbol| symbols.name(symbol));
    let names =
        names.filter(|linked| linked.len() < 256 && start.find(linked).is_some()).take(50_000);
    let scored = names.map(demangle).map(|known| {
        let whole = suggest::likeness(name, &known);
        let is_clone = known.strip_prefix(name).is_some_and(|rest| rest.starts_with('.'));
        let last = suggest::likeness(wanted, last_identifier(&known));
        (if is_clone { 1.0 } else { whole.max(last - 0.01) }, known.replace(char::is_control, "?"))
    });
    suggest::best(scored.filter(|(score, _)| *score > 0.6))
}

fn without_spaces(name: &str) -> String {
    name.replace(' ', "")
}

/// Returns the last identifier outside brackets, or nothing for an operator, which is mangled.
fn last_identifier(name: &str) -> &str {
    let mut depth = 0;
    let end = name.char_indices().rev().find(|&(_, char)| {
        depth += i32::from(">)]".contains(char)) - i32::from("<([".contains(char));
        depth == 0 && (char.is_ascii_alphanumeric() || char == '_')
    });
    let name = end.map_or("", |(at, _)| &name[..=at]);
    let last = name.rsplit(|char: char| !char.is_ascii_alphanumeric() && char != '_').next();
    last.filter(|&last| !name.contains("operator") && last != "const").unwrap_or_default()
}
