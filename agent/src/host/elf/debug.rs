//! Finds the files that hold a binary's debug information.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::dwarf::{DwarfReader, Loading, ReadMeter};
use super::symbols::Symbols;
use super::{Elf, Error, MAX_DEBUG_LEN, dwarf};
use crate::host::process::mapped::Root;

pub const DEBUG_DIR: &str = "/usr/lib/debug";

/// A binary, with its debug information wherever that is.
pub struct Binary {
    pub elf: Elf,
    separate: Option<Elf>,
    /// What `dwz` moved out of several debug files.
    shared: Option<Elf>,
}

impl Binary {
    /// Looks for debug files under `root`, in which the binary is at `path`, and then on the host.
    pub fn open(file: Arc<File>, path: &Path, root: Option<&Root>) -> Result<Self, Error> {
        let elf = Elf::parse(file)?;
        let host = Root::host()?;
        let roots = root.into_iter().chain([&host]).collect();
        let search = DebugFileSearch { roots, owner: elf.file.metadata()?.uid() };
        let separate = if has_dwarf(&elf) { None } else { search.separate(&elf, path) };
        let shared = match &separate {
            Some((elf, path)) => search.shared(elf, path),
            None => search.shared(&elf, path),
        };
        Ok(Self { elf, separate: separate.map(|(elf, _)| elf), shared })
    }

    /// The binary itself, and the debug files that were found for it.
    pub fn files(&self) -> [Option<&File>; 3] {
        [Some(&self.elf), self.separate.as_ref(), self.shared.as_ref()].map(|elf| Some(&*elf?.file))
    }

    /// Makes a binary from copies of its [`Self::files`].
    pub fn of_files(files: [Option<File>; 3]) -> Result<Self, Error> {
        let [elf, separate, shared] =
            files.map(|copy| copy.map(|file| Elf::parse(file.into())).transpose());
        Ok(Self { elf: elf?.ok_or(Error::NotElf)?, separate: separate?, shared: shared? })
    }

    pub fn symbols(&self) -> Result<Symbols, Error> {
        Symbols::best(&self.elf, self.separate.as_ref())
    }

    pub fn is_stripped(&self) -> bool {
        self.elf.section(".symtab").is_none() && self.separate.is_none()
    }

    pub fn debug_file(&self) -> &Elf {
        self.separate.as_ref().unwrap_or(&self.elf)
    }

    pub fn dwarf(
        &self,
        meter: &Arc<ReadMeter>,
        loading: Loading,
    ) -> Result<Option<gimli::Dwarf<DwarfReader>>, Error> {
        let elf = Some(self.debug_file()).filter(|elf| has_dwarf(elf));
        elf.map(|elf| dwarf::load(elf, self.shared.as_ref(), meter, loading)).transpose()
    }

    /// Where its debug file would be found.
    pub fn expected_debug_file(&self) -> Option<PathBuf> {
        self.elf.build_id().as_deref().map(path_of_build_id)
    }
}

fn has_dwarf(elf: &Elf) -> bool {
    elf.section(".debug_info").is_some()
}

fn path_of_build_id(id: &[u8]) -> PathBuf {
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{DEBUG_DIR}/.build-id/{}/{}.debug", &hex[..2], &hex[2..]).into()
}

struct DebugFileSearch<'a> {
    roots: Vec<&'a Root>,
    /// The user who owns the binary.
    owner: u32,
}

impl DebugFileSearch<'_> {
    fn separate(&self, elf: &Elf, path: &Path) -> Option<(Elf, PathBuf)> {
        let id = elf.build_id();
        let link = elf.link(".gnu_debuglink").filter(|(name, _)| !name.contains(&b'/'));
        let mut paths = Vec::from_iter(id.as_deref().map(path_of_build_id));
        if let (Some((name, _)), Some(directory)) = (&link, path.parent()) {
            let mirror = Path::new(DEBUG_DIR).join(directory.strip_prefix("/").ok()?);
            let directories = [directory.to_owned(), directory.join(".debug"), mirror];
            paths.extend(directories.map(|directory| directory.join(OsStr::from_bytes(name))));
        }
        let crc = link.and_then(|(_, rest)| rest.last_chunk().copied()).map(u32::from_le_bytes);
        self.first(paths, |found| {
            (has_dwarf(found) || found.section(".symtab").is_some())
                && if id.is_some() { found.build_id() == id } else { checksum(&found.file) == crc }
        })
    }

    fn shared(&self, elf: &Elf, path: &Path) -> Option<Elf> {
        let (name, id) = elf.link(".gnu_debugaltlink").filter(|(_, id)| id.len() >= 2)?;
        let paths = vec![path.parent()?.join(OsStr::from_bytes(&name)), path_of_build_id(&id)];
        self.first(paths, |found| found.build_id().as_ref() == Some(&id)).map(|(elf, _)| elf)
    }

    fn first(&self, paths: Vec<PathBuf>, fits: impl Fn(&Elf) -> bool) -> Option<(Elf, PathBuf)> {
        let open = |root: &Root, path: &Path| {
            let file = root.open(path).ok()?;
            // The binary chose this name, so it may only lead to what its owner can read.
            let metadata = file.metadata().ok()?;
            let readable =
                [0, metadata.uid()].contains(&self.owner) || metadata.mode() & 0o004 != 0;
            Elf::parse(readable.then_some(file)?.into()).ok().filter(&fits)
        };
        self.roots
            .iter()
            .find_map(|root| paths.iter().find_map(|path| Some((open(root, path)?, path.clone()))))
    }
}

fn checksum(file: &File) -> Option<u32> {
    let (mut hasher, mut buffer, mut offset) = (crc32fast::Hasher::new(), vec![0; 1 << 16], 0);
    while offset <= MAX_DEBUG_LEN {
        match file.read_at(&mut buffer, offset).ok()? {
            0 => return Some(hasher.finalize()),
            len => {
                hasher.update(&buffer[..len]);
                offset += len as u64;
            }
        }
    }
    None
}
