//! The notes that `sys/sdt.h` leaves in a file for each of its probes.

use tripline_common::probe::MAX_ARGUMENTS;
use tripline_stream::model::catalog::Type;

use super::Error;
use super::arguments::Argument;
use crate::host::elf::Elf;
use crate::host::elf::symbols::Symbols;
use crate::plan::resolve::abi::{Arch, ValueSource};
use crate::plan::resolve::symbol::Listed;

/// The most places that one marker can be in, since each needs a program of its own.
const MAX_SITES: usize = 256;

/// One of the places where a probe's macro was expanded.
pub struct Note {
    pub address: u64,
    /// A counter that the program tests before preparing the arguments; zero if there is none.
    pub semaphore: u64,
    name: String,
    arguments: String,
}

impl Note {
    /// `base` is where the section that notes measure from is now; prelinking moves it.
    fn parse(body: &[u8], base: Option<u64>) -> Option<Self> {
        let (words, texts) = body.split_at_checked(24)?;
        let word = |at: usize| u64::from_le_bytes(words.as_chunks().0[at]);
        let mut texts = texts.split(|&byte| byte == 0).map(String::from_utf8_lossy);
        Some(Self {
            address: word(0).wrapping_add(base.map_or(0, |it| it.wrapping_sub(word(1)))),
            semaphore: word(2),
            name: format!("{}:{}", texts.next()?, texts.next()?),
            arguments: texts.next()?.into_owned(),
        })
    }

    /// Reads `-4@%edi 8@[sp, 16]`: sizes, negative if signed, and operands.
    pub fn arguments(&self, symbols: &Symbols) -> Vec<Argument> {
        let distance = |name: &str| {
            let mut found = symbols.all.iter().filter(|it| symbols.name(it) == name.as_bytes());
            let symbol = found.next().filter(|_| found.next().is_none())?;
            Some(symbol.address.wrapping_sub(self.address) as i64)
        };
        let mut texts: Vec<String> = vec![];
        for word in self.arguments.split_whitespace() {
            match texts.last_mut() {
                Some(last) if !word.contains('@') => *last += &format!(" {word}"),
                _ => texts.push(word.into()),
            }
        }
        let argument = |(number, text): (usize, &String)| {
            let (size, operand) = text.split_once('@').unwrap_or(("8", text));
            let ty = match size.ends_with('f') {
                true => Type::Float,
                false => Type::Int { signed: size.starts_with('-') },
            };
            let size =
                size.trim_matches(['-', 'f']).parse().ok().filter(|it| [1, 2, 4, 8].contains(it));
            let operand: Option<ValueSource> =
                size.and(super::operand::parse(Arch::HOST, operand, distance));
            Argument { number: Some(number), operand, size: size.unwrap_or(8), ty }
        };
        texts.iter().take(MAX_ARGUMENTS).enumerate().map(argument).collect()
    }
}

pub fn notes(elf: &Elf, provider: &str, name: &str) -> Result<Vec<Note>, Error> {
    let base = elf.section(".stapsdt.base").map(|it| it.address);
    let bodies = elf.notes(".note.stapsdt")?;
    let wanted = format!("{provider}:{name}");
    let (found, others): (Vec<_>, Vec<_>) =
        bodies.iter().filter_map(|it| Note::parse(it, base)).partition(|it| it.name == wanted);
    match found.len() {
        0 if others.is_empty() => Err(Error::NoUsdt),
        0 => {
            let mut names: Vec<_> = others.into_iter().map(|it| it.name).collect();
            names.sort();
            names.dedup();
            Err(Error::NoSuchUsdt(wanted, Listed(names)))
        }
        1..=MAX_SITES => Ok(found),
        count => Err(Error::TooManySites { count, limit: MAX_SITES }),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_note_gives_readable_sizes(head: [u8; 24], arguments in r"([-1-9f]{0,3}@?[%$\[a-z0-9(),]{0,6} ){0,20}") {
            let body = [&head[..], b"p\0n\0", arguments.as_bytes()].concat();
            let arguments = Note::parse(&body, Some(7)).unwrap().arguments(&Symbols::default());
            prop_assert!(arguments.len() <= MAX_ARGUMENTS);
            prop_assert!(arguments.iter().all(|argument| argument.size.is_power_of_two() && argument.size <= 8));
        }
    }
}
