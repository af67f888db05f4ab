//! Probes in executables and libraries.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Argument, Error, Site, request, usdt};
use crate::host::elf::debug::Binary;
use crate::host::elf::symbols::{Kind, Symbol, Symbols};
use crate::host::mapped::{self, Root};
use crate::model::request::Request;
use crate::model::spec::{EventSpec, Function};
use crate::resolve::symbol::{self, Listed};
use crate::resolve::variable::{DebugInfo, Signature};

/// Where `config` has the offset of a USDT semaphore.
const SEMAPHORE_SHIFT: u32 = 32;

pub struct Probed {
    file: Arc<File>,
    pub path: PathBuf,
    binary: Binary,
    symbols: Symbols,
}

impl Probed {
    /// `typed` is a path, as `pid` sees it or else as the agent does, or a bare name: of a file
    /// that `pid` has loaded, a command, or a system library.
    pub fn open(typed: &str, pid: Option<u32>) -> Result<Self, Error> {
        let root = pid.and_then(|pid| Root::of(pid).ok());
        let (file, path) = in_process(typed, pid, root.as_ref())
            .map_or_else(|| on_host(typed), Ok)
            .map_err(|cause| Error::CannotOpen { path: typed.into(), cause })?;
        let file = Arc::new(file);
        let binary = Binary::open(file.clone(), &path, root.as_ref())?;
        if !binary.elf.is_64 {
            return Err(Error::Not64Bit);
        }
        Ok(Self { file, path, symbols: binary.symbols()?, binary })
    }

    pub fn is_go(&self) -> bool {
        let sections = [".go.buildinfo", ".gopclntab", ".note.go.buildid"];
        sections.iter().any(|it| self.binary.elf.section(it).is_some())
    }

    pub fn function(&self, function: &Function, is_return: bool) -> Result<Symbol, Error> {
        if is_return && self.is_go() {
            return Err(Error::GoReturn);
        }
        let name = function.symbol.clone();
        let fits = |kind| matches!(kind, Kind::Function | Kind::Resolver);
        match symbol::find(&self.symbols, &name, fits)[..] {
            [Symbol { kind: Kind::Resolver, .. }] => Err(Error::Resolver(name)),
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

    pub fn signature(&self, address: u64) -> Option<Signature<DebugInfo>> {
        let loaded = Signature::load(&self.binary, address);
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
            let config = semaphore << SEMAPHORE_SHIFT;
            self.site(spec, note.address, config, note.arguments(&self.symbols))
        };
        usdt::notes(&self.binary.elf, provider, name)?.iter().map(site).collect()
    }

    pub fn site(
        &self,
        spec: &EventSpec,
        address: u64,
        config: u64,
        arguments: Vec<Argument>,
    ) -> Result<Site, Error> {
        // By descriptor, so that the kernel probes the very file that was read.
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let request = request(spec, "uprobe", config, &path, self.offset(address)?)?;
        Ok(Site { request: Request { probed_file: Some(self.file.clone()), ..request }, arguments })
    }

    fn offset(&self, address: u64) -> Result<u64, Error> {
        self.binary.elf.segments.offset_of_address(address).ok_or(Error::NotInFile(address))
    }
}

fn in_process(typed: &str, pid: Option<u32>, root: Option<&Root>) -> Option<(File, PathBuf)> {
    let pid = pid?;
    // The file that it runs is the one meant, even if another has replaced it since.
    let mut loaded =
        mapped::mappings(pid).ok()?.into_iter().filter(|it| it.executable && it.inode != 0);
    let loaded = loaded.find(|it| mapped::answers_to(&it.path, typed));
    match loaded.filter(|_| typed.contains('/') || !Path::new(typed).is_file()) {
        Some(mapping) => Some((mapping.open(pid, root).ok()?, mapping.path)),
        None => Some((
            root.filter(|_| typed.starts_with('/'))?.open(typed.as_ref()).ok()?,
            typed.into(),
        )),
    }
}

fn on_host(typed: &str) -> std::io::Result<(File, PathBuf)> {
    let mut path = PathBuf::from(typed);
    if !typed.contains('/') && !path.is_file() {
        let commands = std::env::var_os("PATH").unwrap_or_default();
        let mut commands = std::env::split_paths(&commands).map(|it| it.join(typed));
        path = commands.find(|it| it.is_file()).or_else(|| library(typed)).unwrap_or(path);
    }
    let path = path.canonicalize()?;
    Ok((mapped::open_regular(&path)?, path))
}

/// The longest name is the library itself: `libc.so` is a linker script.
fn library(name: &str) -> Option<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    [&multiarch, "/usr/lib64", "/usr/lib"].iter().find_map(|directory| {
        let paths = std::fs::read_dir(directory).ok()?.flatten().map(|it| it.path());
        let shared = paths.filter(|it| it.to_string_lossy().contains(".so"));
        shared.filter(|it| mapped::answers_to(it, name)).max_by_key(|it| it.as_os_str().len())
    })
}
