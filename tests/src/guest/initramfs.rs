//! Packs a guest's whole file system.

use std::collections::HashSet;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;
use tempfile::NamedTempFile;

use super::{Arch, Guest, Programs};
use crate::binaries::{cache, peer_path, workspace};

/// What C, C++ and Rust programs load.
const LIBRARIES: [&str; 4] = ["libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"];

pub fn pack(guest: &Guest, programs: &Programs, script: &str) -> Result<NamedTempFile> {
    let file = NamedTempFile::new()?;
    let mut archive = Archive { out: BufWriter::new(file.reopen()?), directories: HashSet::new() };
    let arch = guest.kernel.arch();
    archive.write("/init".as_ref(), include_bytes!("init.sh"))?;
    archive.write("/script".as_ref(), script.as_bytes())?;
    archive.copy(cache().join(format!("guest/busybox-{arch}")), "/bin/busybox")?;

    let (libraries, loader, loader_directory) = match arch {
        Arch::Amd64 => ("/lib/x86_64-linux-gnu", "ld-linux-x86-64.so.2", "/lib64"),
        Arch::Arm64 => ("/usr/aarch64-linux-gnu/lib", "ld-linux-aarch64.so.1", "/lib"),
    };
    archive.copy(Path::new(libraries).join(loader), Path::new(loader_directory).join(loader))?;
    let installed = if arch == Arch::Amd64 { libraries } else { "/lib/aarch64-linux-gnu" };
    for library in LIBRARIES {
        archive.copy(Path::new(libraries).join(library), Path::new(installed).join(library))?;
    }

    archive.copy(&programs.tripline, "/opt/tripline/tripline")?;
    archive.copy(&programs.workload, "/opt/tripline/workload")?;
    archive.copy(&programs.e2e, "/opt/tripline/deps/e2e")?;
    archive.copy(&programs.fixtures, "/opt/tripline/fixtures")?;
    for path in guest.files.iter().chain([&workspace().join("tests")]) {
        archive.copy(path, std::path::absolute(path)?)?;
    }
    if guest.kernel.modules().exists() {
        archive.copy(guest.kernel.modules(), "/modules")?;
    }
    if guest.perf {
        ensure!(arch == Arch::Amd64, "there is no perf for the {arch} guest");
        let perf = peer_path("perf");
        archive.copy(&perf, "/opt/tripline/perf")?;
        for library in libraries_of(&perf)? {
            archive.copy(&library, &library)?;
        }
    }
    cpio::newc::trailer(archive.out)?.flush()?;
    Ok(file)
}

/// Debian 11 with systemd, which starts `script` as a unit. The kernel unpacks one archive after
/// another.
pub fn pack_debian(script: &str, files: &[(&Path, &str)]) -> Result<NamedTempFile> {
    const UNIT: &str = "[Unit]\nWants=basic.target\nAfter=basic.target\n\
                        [Service]\nExecStart=/script\nStandardOutput=tty\n";
    let mut file = NamedTempFile::new()?;
    let system = fs::File::open(cache().join("guest/bullseye.cpio"));
    std::io::copy(&mut system.context("has scripts/setup run?")?, &mut file)?;
    let out = BufWriter::new(file.as_file().try_clone()?);
    let mut archive = Archive { out, directories: HashSet::new() };
    archive.write("/script".as_ref(), script.as_bytes())?;
    archive.write("/etc/systemd/system/script.service".as_ref(), UNIT.as_bytes())?;
    files.iter().try_for_each(|(from, to)| archive.copy(from, to))?;
    cpio::newc::trailer(archive.out)?.flush()?;
    Ok(file)
}

/// Asks the program's own loader, which need not be the host's.
fn libraries_of(program: &Path) -> Result<Vec<PathBuf>> {
    let listing = Command::new(program).env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout;
    let listing = String::from_utf8(listing)?;
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(Into::into).collect())
}

/// Everything in it is readable and executable by every user.
struct Archive {
    out: BufWriter<fs::File>,
    directories: HashSet<PathBuf>,
}

impl Archive {
    fn copy(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (from.as_ref(), to.as_ref());
        if from.is_dir() {
            return fs::read_dir(from)?.try_for_each(|entry| {
                let name = entry?.file_name();
                self.copy(from.join(&name), to.join(&name))
            });
        }
        let data = fs::read(from)
            .with_context(|| format!("cannot read {}; has scripts/setup run?", from.display()))?;
        self.write(to, &data)
    }

    fn write(&mut self, path: &Path, data: &[u8]) -> Result<()> {
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        for &parent in parents.iter().rev() {
            if self.directories.insert(parent.to_owned()) {
                self.entry(parent, libc::S_IFDIR, &[])?;
            }
        }
        self.entry(path, libc::S_IFREG, data)
    }

    fn entry(&mut self, path: &Path, kind: u32, data: &[u8]) -> Result<()> {
        let header = NewcBuilder::new(&path.to_string_lossy()).mode(kind | 0o755);
        let mut entry = header.write(&mut self.out, data.len().try_into()?);
        entry.write_all(data)?;
        entry.finish()?;
        Ok(())
    }
}
