//! Probes in executables and libraries.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use tripline_common::probe::Role;

use super::locate::LocatedFile;
use super::planned::SEMAPHORE_SHIFT;
use super::{Error, Site, locate, request, usdt};
use crate::host::elf::Elf;
use crate::host::elf::debug::Binary;
use crate::host::elf::symbols::{Symbol, SymbolKind, Symbols};
use crate::host::process::mapped::Root;
use crate::perf::request::Request;
use crate::plan::resolve::abi::Signature;
use crate::plan::resolve::symbol;
use crate::plan::resolve::symbol::Listed;
use crate::plan::resolve::variable::DebugInfo;
use crate::spec::event::{EventSpec, Function};
use crate::spec::scope::Scope;

/// What compilers add to the name of a copy of a function that takes other arguments.
const CLONE_MARKS: [&str; 7] =
    ["constprop", "isra", "part", "cold", "specialized", "argprom", "abi0"];

pub fn is_clone(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name);
    let mut parts = name.split('.').skip(1);
    parts.any(|part| CLONE_MARKS.contains(&part))
}

/// An executable or a library that is to be probed.
pub struct Probed {
    pub file: Arc<File>,
    pub path: PathBuf,
    pub binary: Binary,
    pub symbols: Symbols,
    pub warning: Option<String>,
}

impl Probed {
    pub fn open(typed: &str, scope: Option<&Scope>) -> Result<Self, Error> {
        let mut located = locate::file(typed, scope)?;
        let root = located.root.take();
        Self::new(located, root.as_ref())
    }

    /// `root` is the directory tree in which to look for a separate debug file.
    pub fn new(
        LocatedFile { file, path, warning, .. }: LocatedFile,
        root: Option<&Root>,
    ) -> Result<Self, Error> {
        let file = Arc::new(file);
        let binary = Binary::open(file.clone(), &path, root)?;
        if !binary.elf.is_64 {
            return Err(Error::Not64Bit);
        }
        Ok(Self { file, path, symbols: binary.symbols()?, binary, warning })
    }

    pub fn is_go(&self) -> bool {
        let sections = [".go.buildinfo", ".gopclntab", ".note.go.buildid"];
        sections.iter().any(|it| self.binary.elf.section(it).is_some())
    }

    pub fn function(&self, function: &Function) -> Result<Symbol, Error> {
        let name = function.symbol.clone();
        let fits = |kind| matches!(kind, SymbolKind::Function | SymbolKind::Resolver);
        let mut found = symbol::find(&self.symbols, &name, fits);
        // Demangled, a C++ function's clones and its cold part have its name.
        let is_original = |symbol: &Symbol| !is_clone(self.symbols.name(symbol));
        if found.iter().any(is_original) {
            found.retain(is_original);
        }
        match found[..] {
            [Symbol { kind: SymbolKind::Resolver, .. }] => Err(Error::Resolver(name)),
            [it] if function.offset > 0 && function.offset >= it.size => {
                Err(Error::PastEnd(it.size))
            }
            [it] => Ok(it),
            [] => {
                let stripped =
                    "the file is stripped: only the functions that it exports have names";
                let near = symbol::nearest(&self.symbols, &name, fits);
                let near = near.map(|(_, it)| format!("did you mean `{it}`?"));
                let hints =
                    near.into_iter().chain(self.binary.is_stripped().then(|| stripped.into()));
                Err(Error::NoSuchFunction(name, Listed(hints.collect())))
            }
            ref found => Err(Error::Ambiguous(
                name,
                Listed(symbol::candidates(&self.symbols, found).collect()),
            )),
        }
    }

    pub fn signature(&self, address: u64, is_clone: bool) -> Option<Signature<DebugInfo>> {
        let loaded = Signature::load(&self.binary, address, is_clone);
        loaded.inspect_err(|error| log::debug!("{:?}: {error}", self.path)).ok().flatten()
    }

    pub fn usdt_sites(
        &self,
        spec: &EventSpec,
        provider: &str,
        name: &str,
    ) -> Result<Vec<Site>, Error> {
        let site = |note: &usdt::Note| {
            let semaphore = if note.semaphore == 0 { 0 } else { self.offset(note.semaphore)? };
            let request = self.request(spec, note.address, semaphore << SEMAPHORE_SHIFT)?;
            Ok(Site { request, role: Role::Hit, arguments: note.arguments(&self.symbols) })
        };
        usdt::notes(&self.binary.elf, provider, name)?.iter().map(site).collect()
    }

    pub fn request(&self, spec: &EventSpec, address: u64, config: u64) -> Result<Request, Error> {
        site_request(&request(spec, "uprobe", config)?, &self.file, &self.binary.elf, address)
    }

    fn offset(&self, address: u64) -> Result<u64, Error> {
        self.binary.elf.segments.offset_of_address(address).ok_or(Error::NotInFile(address))
    }
}

/// Makes a request like another, but for this address in a file.
pub fn site_request(
    like: &Request,
    file: &Arc<File>,
    elf: &Elf,
    address: u64,
) -> Result<Request, Error> {
    let offset = elf.segments.offset_of_address(address).ok_or(Error::NotInFile(address))?;
    // The path names the descriptor, so that the kernel probes the very file that was read.
    let probe_text = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
    let request = Request { probe_text, probed_file: Some(file.clone()), ..like.clone() };
    Ok(request.with(|it| it.config2 = offset))
}
