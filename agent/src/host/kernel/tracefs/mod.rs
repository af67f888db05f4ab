//! The kernel's list of tracepoints and their layouts.

pub mod dynamic;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use procfs::process::Process;
use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use tripline_stream::decode::format;

const USUAL_PLACE: &str = "/sys/kernel/tracing";
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "tracefs is not mounted, and mounting it privately needs CAP_SYS_ADMIN\n  \
         fix: run as root, or `mount -t tracefs nodev {USUAL_PLACE}`"
    )]
    NotMounted,
    #[error("this kernel has no tracefs: it was built without CONFIG_EVENT_TRACING")]
    Unsupported,
    #[error("cannot mount tracefs: {0}")]
    Mount(io::Error),
    #[error("this user may not read tracefs at {}\n  fix: run as root", .0.display())]
    Forbidden(PathBuf),
    #[error("cannot read {path} in tracefs: {cause}")]
    Read { path: String, cause: io::Error },
}

pub struct Tracefs {
    root: OwnedFd,
}

impl Tracefs {
    /// Uses any mounted tracefs, or else a detached mount that ends with this value.
    pub fn find() -> Result<Self, Error> {
        let mut forbidden = None;
        let elsewhere = std::iter::once_with(mount_points).flatten();
        for place in std::iter::once(USUAL_PLACE.into()).chain(elsewhere) {
            match Self::at(&place) {
                Ok(found) => return Ok(found),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    forbidden = Some(place);
                }
                Err(_) => {}
            }
        }
        Self::mount_detached().map_err(|errno| match errno {
            rustix::io::Errno::PERM => forbidden.map_or(Error::NotMounted, Error::Forbidden),
            rustix::io::Errno::NODEV => Error::Unsupported,
            other => Error::Mount(other.into()),
        })
    }

    pub fn at(root: &Path) -> io::Result<Self> {
        let root = rustix::fs::open(root, DIRECTORY, Mode::empty())?;
        // The usual place is an empty directory when nothing is mounted on it.
        rustix::fs::openat(&root, "events", DIRECTORY, Mode::empty())?;
        Ok(Self { root })
    }

    fn mount_detached() -> rustix::io::Result<Self> {
        let context = rustix::mount::fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        rustix::mount::fsconfig_create(&context)?;
        let attributes = MountAttrFlags::empty();
        let root = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        log::debug!("tracefs is not mounted: using a private mount");
        Ok(Self { root })
    }

    /// The systems' names in order, without the one that holds agents' own probes.
    pub fn systems(&self) -> Result<Vec<String>, Error> {
        let mut systems = self.directories("events")?;
        systems.retain(|system| system != dynamic::SYSTEM);
        Ok(systems)
    }

    /// The names of a system's events in order. An unknown system has none.
    pub fn events(&self, system: &str) -> Result<Vec<String>, Error> {
        self.directories(&format!("events/{system}"))
    }

    /// The text of a tracepoint's `format` file, if there is such a tracepoint.
    pub fn format(&self, system: &str, name: &str) -> Result<Option<String>, Error> {
        Ok(self.read(&format!("events/{system}/{name}/format"))?.map(format::without_attributes))
    }

    /// The `config` of a tracepoint's perf event.
    pub fn id(&self, system: &str, name: &str) -> Result<u64, Error> {
        let path = format!("events/{system}/{name}/id");
        let id = self.read(&path)?.and_then(|text| text.trim().parse().ok());
        id.ok_or_else(|| Error::Read { path, cause: io::ErrorKind::NotFound.into() })
    }

    /// The text of a file below the root, if it exists.
    pub fn read(&self, path: &str) -> Result<Option<String>, Error> {
        self.with(path, OFlags::CLOEXEC, |file| {
            let mut bytes = Vec::with_capacity(4096);
            // Reading through `take` does not ask for the size, which tracefs would give as 0.
            File::from(file).take(u64::MAX).read_to_end(&mut bytes)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        })
    }

    /// Opens a file of commands. To truncate one would remove every tool's definitions.
    fn append(&self, path: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.root, path, flags, Mode::empty())?.into())
    }

    fn directories(&self, path: &str) -> Result<Vec<String>, Error> {
        let names = self.with(path, DIRECTORY, |directory| {
            let mut names = Vec::new();
            for entry in Dir::new(directory)? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy();
                if entry.file_type() == FileType::Directory && !name.starts_with('.') {
                    names.push(name.into_owned());
                }
            }
            names.sort_unstable();
            Ok(names)
        })?;
        Ok(names.unwrap_or_default())
    }

    fn with<T>(
        &self,
        path: &str,
        flags: OFlags,
        read: impl FnOnce(OwnedFd) -> io::Result<T>,
    ) -> Result<Option<T>, Error> {
        match rustix::fs::openat(&self.root, path, flags, Mode::empty()) {
            Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTDIR) => Ok(None),
            opened => (opened.map_err(io::Error::from).and_then(read).map(Some))
                .map_err(|cause| Error::Read { path: path.into(), cause }),
        }
    }
}

fn mount_points() -> Vec<PathBuf> {
    let mounts = Process::myself().and_then(|process| process.mountinfo()).into_iter().flatten();
    mounts
        .filter_map(|mount| match mount.fs_type.as_str() {
            "tracefs" => Some(mount.mount_point),
            "debugfs" => Some(mount.mount_point.join("tracing")),
            _ => None,
        })
        .collect()
}
