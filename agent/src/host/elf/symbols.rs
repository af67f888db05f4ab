//! Symbol tables, and the names that people know their symbols by.

use std::borrow::Cow;

use object::elf::{self, Rela64, Sym32, Sym64};
use object::read::elf::{Rela, Sym};
use object::{LittleEndian as LE, pod};
use tripline_stream::model::record::until_nul;

use super::{Elf, Error, MAX_SECTION_LEN};

/// Names are cut here, mangled or not.
pub const MAX_NAME_LEN: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    Function,
    /// A function that only picks an implementation when the program loads.
    Resolver,
    Variable,
    ThreadLocal,
}

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    pub address: u64,
    pub size: u64,
    pub kind: SymbolKind,
    pub global: bool,
    /// Whether it is kept only for programs that were linked against an older version.
    superseded: bool,
    name: u32,
    /// The name of the source file that a local symbol belongs to; zero if there is none.
    source: u32,
}

/// The symbols that a file defines.
#[derive(Default)]
pub struct Symbols {
    pub all: Vec<Symbol>,
    names: Vec<u8>,
}

impl Symbols {
    /// The full table, which stripping removes.
    pub fn full(elf: &Elf) -> Result<Self, Error> {
        Self::read(elf, ".symtab")
    }

    pub fn exported(elf: &Elf) -> Result<Self, Error> {
        Self::read(elf, ".dynsym")
    }

    /// The fullest table that a file or its separate debug file has.
    pub fn best(elf: &Elf, debug: Option<&Elf>) -> Result<Self, Error> {
        match [Some(elf), debug]
            .into_iter()
            .flatten()
            .find(|file| file.section(".symtab").is_some())
        {
            Some(unstripped) => Self::full(unstripped),
            None => Self::exported(elf),
        }
    }

    fn read(elf: &Elf, table: &str) -> Result<Self, Error> {
        let names = elf.section(table).and_then(|section| elf.sections.get(section.link)?.as_ref());
        let Some(names) = names else { return Ok(Self::default()) };
        let entries = elf.read(table)?;
        let versions = if table == ".dynsym" { elf.read(".gnu.version")? } else { vec![] };
        let defined = if elf.is_64 { defined::<Sym64<LE>> } else { defined::<Sym32<LE>> };
        let names = elf.read_at_most(names, MAX_SECTION_LEN)?;
        Ok(Self { all: defined(&entries, &versions), names })
    }

    /// The full table marks a superseded version in the name: `name@old`, but `name@@current`.
    pub fn is_superseded(&self, symbol: &Symbol) -> bool {
        symbol.superseded || memchr::memchr_iter(b'@', self.text(symbol.name)).count() == 1
    }

    /// The name as the linker knows it, without a version.
    pub fn name(&self, symbol: &Symbol) -> &[u8] {
        let name = self.text(symbol.name);
        &name[..memchr::memchr(b'@', name).unwrap_or(name.len())]
    }

    pub fn source(&self, symbol: &Symbol) -> Option<&[u8]> {
        Some(self.text(symbol.source)).filter(|name| !name.is_empty())
    }

    fn text(&self, offset: u32) -> &[u8] {
        let rest = self.names.get(offset as usize..).unwrap_or_default();
        until_nul(&rest[..rest.len().min(MAX_NAME_LEN)])
    }

    pub fn memory(&self) -> usize {
        self.names.len() + size_of_val(self.all.as_slice())
    }
}

fn defined<S: Sym<Endian = LE>>(entries: &[u8], versions: &[u8]) -> Vec<Symbol> {
    let mut source = 0;
    let symbol = |(index, entry): (usize, &S)| {
        let kind = match entry.st_type() {
            elf::STT_FILE => {
                source = entry.st_name(LE);
                return None;
            }
            _ if entry.is_undefined(LE) || entry.is_absolute(LE) => return None,
            elf::STT_FUNC => SymbolKind::Function,
            elf::STT_GNU_IFUNC => SymbolKind::Resolver,
            elf::STT_OBJECT => SymbolKind::Variable,
            elf::STT_TLS => SymbolKind::ThreadLocal,
            _ => return None,
        };
        Some(Symbol {
            address: entry.st_value(LE).into(),
            size: entry.st_size(LE).into(),
            kind,
            global: !entry.is_local(),
            // Each symbol has two bytes in `.gnu.version`, whose top bit is `VERSYM_HIDDEN`.
            superseded: versions.get(index * 2 + 1).is_some_and(|high| high & 0x80 != 0),
            name: entry.st_name(LE),
            source: if entry.is_local() { source } else { 0 },
        })
    };
    let entries = pod::slice_from_all_bytes(entries).unwrap_or_default();
    entries.iter().enumerate().filter_map(symbol).collect()
}

/// The address of the word in which the dynamic linker stores where a library's variable really
/// is. That is elsewhere when the executable, or an earlier library, defines it too.
pub fn binding_of(elf: &Elf, address: u64) -> Result<Option<u64>, Error> {
    if !elf.is_64 {
        return Ok(None);
    }
    let (symbols, relocations) = (elf.read(".dynsym")?, elf.read(".rela.dyn")?);
    let symbols: &[Sym64<LE>] = pod::slice_from_all_bytes(&symbols).unwrap_or_default();
    let relocations: &[Rela64<LE>] = pod::slice_from_all_bytes(&relocations).unwrap_or_default();
    let binding = relocations.iter().find(|relocation| {
        matches!(relocation.r_type(LE, false), elf::R_X86_64_GLOB_DAT | elf::R_AARCH64_GLOB_DAT)
            && symbols
                .get(relocation.r_sym(LE, false) as usize)
                .is_some_and(|symbol| symbol.st_value(LE) == address)
    });
    Ok(binding.map(|relocation| relocation.r_offset(LE)))
}

/// A C++ or Rust name as it is written in the source, without parameters; any other as it is.
pub fn demangle(name: &[u8]) -> Cow<'_, str> {
    demangle_with(name, &cpp_demangle::DemangleOptions::new().no_params().no_return_type())
}

/// Like [`demangle`], but with a C++ function's parameters, which tell overloads apart.
pub fn demangle_signature(name: &[u8]) -> Cow<'_, str> {
    demangle_with(name, &cpp_demangle::DemangleOptions::new().no_return_type())
}

fn demangle_with<'a>(name: &'a [u8], options: &cpp_demangle::DemangleOptions) -> Cow<'a, str> {
    use std::fmt::Write;
    let name = &name[..name.len().min(MAX_NAME_LEN)];
    let plain = String::from_utf8_lossy(name);
    if !name.starts_with(b"_Z") && !name.starts_with(b"_R") {
        return plain;
    }
    let mut out = Bounded(String::new());
    let written = match rustc_demangle::try_demangle(&plain) {
        // Rust's older scheme is C++'s with a hash at the end.
        Ok(rust) if name.starts_with(b"_R") || plain.contains("17h") => {
            write!(out, "{rust:#}").is_ok()
        }
        _ => cpp_demangle::Symbol::new(name)
            .is_ok_and(|symbol| symbol.structured_demangle(&mut out, options).is_ok()),
    };
    if written { out.0.into() } else { plain }
}

/// Stops a short name whose back-references expand exponentially.
struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME_LEN { Err(std::fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_the_source() {
        for (mangled, source) in [
            ("counter", "counter"),
            ("_ZN2ns3BoxIiLi2EE4sizeE", "ns::Box<int, 2>::size"),
            ("_ZN2ns4bumpEi", "ns::bump"),
            ("_ZN3app5STATE17h0123456789abcdefE", "app::STATE"),
            ("_RNvCs1234_3app5STATE", "app::STATE"),
            ("_Znonsense", "_Znonsense"),
        ] {
            assert_eq!(demangle(mangled.as_bytes()), source);
        }
        assert_eq!(demangle_signature(b"_ZN2ns4bumpEi"), "ns::bump(int)");
    }

    #[test]
    fn a_name_that_doubles_forty_times_stays_mangled() {
        let digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars();
        let doubling: String = digits.map(|digit| format!("S_IS{digit}_S{digit}_E")).collect();
        let name = format!("_Z1f1pIiiE{doubling}");
        assert_eq!(demangle_signature(name.as_bytes()), name);
    }
}
