//! Reads a TOML table as a command line. Its keys are long options, so the two cannot differ.

use std::error::Error as _;
use std::ops::Range;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use tripline_stream::suggest;

/// What is wrong, and in which bytes of the file.
#[derive(Debug)]
pub struct Fault {
    pub at: Range<usize>,
    pub message: String,
}

pub type TomlValue<'a> = Spanned<DeValue<'a>>;

pub fn fault<T>(at: &Spanned<T>, message: impl ToString) -> Fault {
    Fault { at: at.span(), message: message.to_string() }
}

pub fn as_table<'v, 'a>(key: &str, value: &'v TomlValue<'a>) -> Result<&'v DeTable<'a>, Fault> {
    let found = value.get_ref();
    let wrong = || fault(value, format!("`{key}` takes a table, and this is {}", kind(found)));
    found.as_table().ok_or_else(wrong)
}

fn kind(value: &DeValue) -> String {
    let name = value.type_str();
    format!("{} {name}", if name.starts_with(['a', 'i']) { "an" } else { "a" })
}

/// An array's elements, or else the value itself.
pub fn items<'v, 'a>(key: &str, value: &'v TomlValue<'a>) -> Result<&'v [TomlValue<'a>], Fault> {
    match value.get_ref().as_array() {
        Some(array) if array.is_empty() => Err(empty(key, value)),
        Some(array) => Ok(array),
        None => Ok(std::slice::from_ref(value)),
    }
}

/// A template leaves such a value where its variable is unset. To read it as an absent key would
/// take away a scope or a filter.
fn empty(key: &str, value: &TomlValue) -> Fault {
    fault(value, format!("`{key}` has an empty value; give it one, or remove the key"))
}

/// Refuses any key that is not `known`, and names the nearest.
pub fn check_keys(table: &DeTable, known: &[&str]) -> Result<(), Fault> {
    let unknown = table.keys().filter(|key| !known.contains(&key.get_ref().as_ref()));
    let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(()) };
    let typed: String = key.get_ref().chars().take(64).collect();
    let nearest = suggest::nearest_by_start(&typed, known).unwrap_or(&"");
    let typed = typed.escape_debug();
    Err(fault(key, format!("unknown key `{typed}`; the nearest valid one here is `{nearest}`")))
}

/// The command line that a table stands for.
pub struct CommandLine {
    command: Command,
    words: Vec<(String, Range<usize>)>,
    table: Range<usize>,
}

impl CommandLine {
    /// Takes all but the keys in `apart`, which the caller reads itself.
    pub fn new(command: Command, table: Spanned<&DeTable>, apart: &[&str]) -> Result<Self, Fault> {
        let mut command = command.no_binary_name(true).disable_help_flag(true);
        command.build();
        let options = command.get_arguments().filter_map(Arg::get_long);
        check_keys(table.get_ref(), &options.chain(apart.iter().copied()).collect::<Vec<_>>())?;
        let mut line = Self { command, words: Vec::new(), table: table.span() };
        for (key, value) in table.into_inner() {
            if !apart.contains(&key.get_ref().as_ref()) {
                line.push(key.get_ref(), value)?;
            }
        }
        Ok(line)
    }

    pub fn push(&mut self, key: &str, value: &TomlValue) -> Result<(), Fault> {
        let option = self.command.get_arguments().find(|option| option.get_long() == Some(key));
        let repeats = option.is_some_and(|option| matches!(option.get_action(), ArgAction::Append));
        let values = option.and_then(Arg::get_num_args).unwrap_or_default();
        let (needs_value, takes_value) = (values.min_values() > 0, values.takes_values());
        let delimiter = option.and_then(Arg::get_value_delimiter);
        for item in if repeats { items(key, value)? } else { std::slice::from_ref(value) } {
            let word = match item.get_ref() {
                DeValue::Boolean(false) if !needs_value => continue,
                DeValue::Boolean(true) if !needs_value => format!("--{key}"),
                _ if !takes_value => return Err(fault(item, format!("`{key}` is true or false"))),
                DeValue::String(text) => {
                    let parts = text.split(|symbol| Some(symbol) == delimiter).map(str::trim);
                    let parts = Vec::from_iter(parts);
                    if parts.contains(&"") {
                        return Err(empty(key, item));
                    }
                    format!("--{key}={}", parts.join(&String::from_iter(delimiter)))
                }
                DeValue::Integer(number) => {
                    let number = i64::from_str_radix(number.as_str(), number.radix());
                    format!("--{key}={}", number.map_err(|error| fault(item, error))?)
                }
                DeValue::Float(number) => format!("--{key}={}", number.as_str()),
                other => {
                    let found = kind(other);
                    let message =
                        format!("`{key}` takes a string or a number, and this is {found}");
                    return Err(fault(item, message));
                }
            };
            self.words.push((word, item.span()));
        }
        Ok(())
    }

    pub fn words(&self) -> impl Iterator<Item = &String> {
        self.words.iter().map(|(word, _)| word)
    }

    /// Parses the words. A fault is blamed on the first word that brings it about.
    pub fn parse<T: FromArgMatches>(&self) -> Result<T, Fault> {
        let attempt = |len: usize| {
            let matches = self.command.clone().try_get_matches_from(self.words().take(len));
            matches
                .and_then(|matches: ArgMatches| T::from_arg_matches(&matches))
                .map_err(|error| complaint(&error))
        };
        attempt(self.words.len()).map_err(|message| {
            let lens = Vec::from_iter(0..self.words.len());
            let len = lens.partition_point(|&len| attempt(len).err().as_ref() != Some(&message));
            let at = len.checked_sub(1).map_or(&self.table, |last| &self.words[last].1);
            Fault { at: at.clone(), message }
        })
    }
}

/// Clap's message, with options spelled as keys.
fn complaint(error: &clap::Error) -> String {
    let text = error.to_string();
    let text = text.strip_prefix("error: ").unwrap_or(&text);
    match (error.kind(), error.source()) {
        (_, Some(cause)) => cause.to_string(),
        (ErrorKind::ValueValidation, _) => text.trim().into(),
        _ => {
            let first_paragraph = text.split("\n\n").next().unwrap_or_default();
            let words = first_paragraph.split_whitespace().filter(|word| !word.starts_with('<'));
            let as_key = |word: &str| match word.trim_matches('\'').strip_prefix("--") {
                Some(key) => format!("`{key}`"),
                None => word.replace("argument", "key"),
            };
            words.map(as_key).collect::<Vec<_>>().join(" ")
        }
    }
}
