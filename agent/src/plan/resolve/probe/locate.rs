//! Finds the file that a probe's path means.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tripline_stream::model::mapping::Mapping;

use super::Error;
use crate::host::process::mapped::{MappedFile, Root};
use crate::host::process::{mapped, threads};
use crate::spec::scope::{Scope, Tasks};

pub struct LocatedFile {
    pub file: File,
    pub path: PathBuf,
    /// The root directory of the process in which the file was found.
    pub root: Option<Root>,
    /// Why the probe may have fewer hits than its user expects.
    pub warning: Option<String>,
}

/// `typed` is a path, as the scope's processes see it or else as the agent does, or a bare name: of
/// a file that they have loaded, of a command, or of a system library.
pub fn file(typed: &str, scope: Option<&Scope>) -> Result<LocatedFile, Error> {
    let running = scope.map(running).unwrap_or_default();
    if let Some(found) = loaded(typed, &running)? {
        return Ok(found);
    }
    let root = scope.and_then(root);
    let (file, path) = unloaded(typed, root.as_ref(), scope.and_then(|it| it.program.as_deref()))?;
    let mut all = running.iter().flat_map(|(_, mappings)| mappings);
    let is_loaded = all.clone().any(|it| it.is(&file).unwrap_or(false));
    let warning = running.first().filter(|_| !is_loaded).map(|(tid, _)| {
        let namesake = all.find(|it| it.path.file_name() == path.file_name());
        let instead = namesake.map(|it| format!(". It has loaded {}", it.path.display()));
        format!(
            "process {tid} has not loaded {}, so there are no hits until it or a child does{}",
            path.display(),
            instead.unwrap_or_default()
        )
    });
    Ok(LocatedFile { file, path, root, warning })
}

/// Opens the root directory of the first process in scope, if that is running already.
pub fn root(scope: &Scope) -> Option<Root> {
    let first = scope.ids().first().filter(|_| !matches!(scope.tasks, Tasks::Command(_)))?;
    Root::of(threads::live(*first)).ok()
}

/// Opens the file that a program would load if it started now.
pub fn unloaded(
    typed: &str,
    root: Option<&Root>,
    launched: Option<&Path>,
) -> Result<(File, PathBuf), Error> {
    let cannot_open = |cause| Error::CannotOpen { path: typed.into(), cause };
    let in_root = root.filter(|_| typed.starts_with('/'));
    if let Some(file) = in_root.and_then(|it| it.open(typed.as_ref()).ok()) {
        return Ok((file, typed.into()));
    }
    let path = on_host(typed, launched)?.canonicalize().map_err(cannot_open)?;
    Ok((mapped::open_regular(&path).map_err(cannot_open)?, path))
}

/// Lists a thread of each running process in scope, with the files that it has mapped as code.
pub fn running(scope: &Scope) -> Vec<(u32, Vec<Mapping>)> {
    let ids = if matches!(scope.tasks, Tasks::Command(_)) { &[] } else { scope.ids() };
    ids.iter().map(|&id| threads::live(id)).map(|tid| (tid, code_of(tid))).collect()
}

pub fn code_of(tid: u32) -> Vec<Mapping> {
    let mut all = mapped::mappings(tid).unwrap_or_default();
    all.retain(|mapping| mapping.executable && mapping.inode != 0);
    all
}

/// Finds the file among those that the processes run, even if another has replaced it since.
fn loaded(typed: &str, running: &[(u32, Vec<Mapping>)]) -> Result<Option<LocatedFile>, Error> {
    // A file that was removed has no canonical path.
    let absolute = std::path::absolute(typed).ok().filter(|_| typed.contains('/'));
    let fits = |mapping: &&Mapping| {
        mapped::answers_to(&mapping.path, typed) || absolute.as_ref() == Some(&mapping.path)
    };
    let mut found = running.iter().filter_map(|(tid, all)| Some((*tid, all.iter().find(fits)?)));
    let Some((tid, mapping)) = found.next() else { return Ok(None) };
    let (root, path) = (Root::of(tid).ok(), mapping.path.clone());
    let file = mapping.open(tid, root.as_ref());
    let file = file.map_err(|cause| Error::CannotOpen { path: typed.into(), cause })?;
    let other =
        found.find(|(_, other)| (other.device, other.inode) != (mapping.device, mapping.inode));
    let warning = match other {
        Some((other, it)) => Some(format!(
            "process {other} has no hits: its {} is another file than the one of process {tid}",
            it.path.display()
        )),
        None => file.metadata().is_ok_and(|it| it.nlink() == 0).then(|| {
            format!(
                "process {tid} runs a {} that has been replaced. That is the one probed",
                path.display()
            )
        }),
    };
    Ok(Some(LocatedFile { file, path, root, warning }))
}

fn on_host(typed: &str, launched: Option<&Path>) -> Result<PathBuf, Error> {
    if typed.contains('/') {
        return Ok(typed.into());
    }
    if let Some(program) =
        launched.filter(|program| program.file_name().is_some_and(|it| it == typed))
    {
        return Ok(program.into());
    }
    let commands = std::env::var_os("PATH").unwrap_or_default();
    let mut commands = std::env::split_paths(&commands).map(|it| it.join(typed));
    let installed = commands.find(|it| it.is_file()).or_else(|| library(typed));
    match installed {
        Some(other)
            if is_elf(typed.as_ref())
                && other.canonicalize().ok() != Path::new(typed).canonicalize().ok() =>
        {
            Err(Error::AmbiguousFile(typed.into(), other))
        }
        installed => Ok(installed.unwrap_or(typed.into())),
    }
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let read = mapped::open_regular(path).and_then(|it| it.read_exact_at(&mut magic, 0));
    read.is_ok() && magic == object::elf::ELFMAG
}

/// Finds a system library, by the agent's own copy if it has one. The longest name is that of the
/// library itself: `libc.so` is a linker script.
fn library(name: &str) -> Option<PathBuf> {
    let mut own = code_of(std::process::id()).into_iter().map(|it| it.path);
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    own.find(|it| mapped::answers_to(it, name)).or_else(|| {
        [&multiarch, "/usr/lib64", "/usr/lib"].iter().find_map(|directory| {
            let paths = std::fs::read_dir(directory).ok()?.flatten().map(|it| it.path());
            let shared = paths.filter(|it| it.to_string_lossy().contains(".so"));
            shared.filter(|it| mapped::answers_to(it, name)).max_by_key(|it| it.as_os_str().len())
        })
    })
}
