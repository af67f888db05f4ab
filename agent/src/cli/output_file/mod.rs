//! An output: a stream, or a private file that replaces an old one only once the run has begun.

mod target;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use tripline_stream::output::write_behind::WriteBehind;
use tripline_stream::recording;

use self::target::{DirectoryEntry, OutputTarget};
use crate::host::process::launch;
use crate::host::process::mapped::open_regular;
use crate::options::Usage;
use crate::sys::process::inherited_descriptor;

pub const CANNOT_WRITE: &str = "cannot write the output";
/// Emptying a large file takes seconds, and a flood goes on meanwhile.
const MAX_BACKLOG: usize = 64 << 20;

/// What the output holds, which decides how it treats an old file.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputContent {
    /// A report keeps an old file's inode if that is private, so that `tail -f` goes on following
    /// it.
    Report,
    /// A recording always gets a new inode, since `report` may be reading the old one.
    Recording,
}

/// Dropping an output before [`Self::begin`] leaves the file system as it was found.
pub struct OutputFile {
    name: String,
    pending: Option<Pending>,
    is_terminal: bool,
    writer: OutputWriter,
}

/// What [`OutputFile::begin`] has to do.
enum Pending {
    Stream,
    Create(DirectoryEntry),
    Created(DirectoryEntry),
    Truncate(File),
    Replace(DirectoryEntry),
}

/// Until the output has begun, its writer keeps in memory whatever it cannot write.
#[derive(Clone, Default)]
pub struct OutputWriter(Arc<(Mutex<WriterState>, Condvar)>);

#[derive(Default)]
struct WriterState {
    file: Option<WriteBehind>,
    backlog: Vec<u8>,
    has_begun: bool,
}

impl OutputFile {
    /// `None` and `-` are standard output. `command` is what the run will launch.
    pub fn open(path: Option<&Path>, content: OutputContent, command: &[OsString]) -> Result<Self> {
        let Some(path) = path.filter(|path| *path != Path::new("-")) else {
            return Ok(Self::new("standard output".into(), Pending::Stream, Some(stdout()?)));
        };
        let name = path.display().to_string();
        let cannot_create = || format!("cannot create {name}");
        let entry = match OutputTarget::find(path).with_context(cannot_create)? {
            OutputTarget::Stream(file) => return Ok(Self::new(name, Pending::Stream, Some(file))),
            OutputTarget::Entry(entry) => entry,
        };
        spare(path, content, command)?;
        let pending =
            match (content == OutputContent::Report).then(|| entry.open_private()).flatten() {
                Some(file) => Pending::Truncate(file),
                None => {
                    entry.check_replaceable().with_context(cannot_create)?;
                    let is_taken = entry.status().with_context(cannot_create)?.is_some();
                    if is_taken { Pending::Replace(entry) } else { Pending::Create(entry) }
                }
            };
        Ok(Self::new(name, pending, None))
    }

    fn new(name: String, pending: Pending, stream: Option<File>) -> Self {
        let (is_terminal, writer) =
            (stream.as_ref().is_some_and(File::is_terminal), OutputWriter::default());
        writer.lock().file = stream.map(WriteBehind::new);
        Self { name, pending: Some(pending), is_terminal, writer }
    }

    /// Whether beginning it would destroy nothing.
    pub fn is_stream(&self) -> bool {
        matches!(self.pending, Some(Pending::Stream))
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// Creates the file if its name is free, so that a failure comes before a command runs.
    pub fn writer(&mut self) -> Result<OutputWriter> {
        let is_new = |pending: &mut Pending| matches!(pending, Pending::Create(_));
        if let Some(Pending::Create(entry)) = self.pending.take_if(is_new) {
            let file = entry.create().with_context(|| format!("cannot create {}", self.name))?;
            self.writer.lock().file = Some(WriteBehind::new(file));
            self.pending = Some(Pending::Created(entry));
        }
        Ok(self.writer.clone())
    }

    /// Gives up the old file, and writes what was held back. Later calls do nothing.
    pub fn begin(&mut self) -> io::Result<()> {
        let file = match self.pending.take() {
            None => return Ok(()),
            Some(Pending::Stream | Pending::Created(_)) => Ok(None),
            Some(Pending::Truncate(file)) => file.set_len(0).map(|()| Some(file)),
            Some(Pending::Create(entry) | Pending::Replace(entry)) => {
                entry.remove().and_then(|()| entry.create()).map(Some)
            }
        };
        let state = &mut *self.writer.lock();
        state.has_begun = true;
        self.writer.0.1.notify_all();
        if let Some(file) = file? {
            state.file = Some(WriteBehind::new(file));
        }
        let backlog = std::mem::take(&mut state.backlog);
        state.file.iter_mut().try_for_each(|file| file.write_all(&backlog))
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if let Some(Pending::Created(entry)) = &self.pending {
            let _ = entry.remove();
        }
    }
}

impl OutputWriter {
    fn lock(&self) -> MutexGuard<'_, WriterState> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Write for OutputWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_full =
            |state: &mut WriterState| !state.has_begun && state.backlog.len() > MAX_BACKLOG;
        let waited = self.0.1.wait_while(self.lock(), is_full);
        let WriterState { file, backlog, has_begun } =
            &mut *waited.unwrap_or_else(PoisonError::into_inner);
        let written = match file {
            Some(file) if backlog.is_empty() => file.write(bytes),
            _ => Err(io::Error::other("it could not be opened")),
        };
        // An early failure comes again in `begin`, where it no longer keeps a command from running.
        if written.is_err() && !*has_begun {
            backlog.extend(bytes);
            return Ok(bytes.len());
        }
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Standard output without its line buffer.
pub fn stdout() -> Result<File> {
    Ok(inherited_descriptor(libc::STDOUT_FILENO).context("cannot use standard output")?.into())
}

/// Refuses an old file that cannot have been meant. No output starts like a program, so that test
/// covers whatever is traced or probed: executables, libraries and scripts.
fn spare(path: &Path, content: OutputContent, command: &[OsString]) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let Some(old) = identity(path) else { return Ok(()) };
    let (name, mut head) = (path.display(), Vec::new());
    let _ = open_regular(path).and_then(|file| file.take(4).read_to_end(&mut head));
    let program = command.first().and_then(|name| launch::find_program(name).ok());
    let mut named = program.iter().map(AsRef::as_ref).chain(command.iter().skip(1).map(Path::new));
    if head == object::elf::ELFMAG || head.starts_with(b"#!") {
        bail!(Usage(format!("{name} is a program, which -o would destroy; choose another name")));
    } else if !head.is_empty() && named.any(|used| identity(used) == Some(old)) {
        bail!(Usage(format!(
            "the command uses {name}, which -o would destroy; choose another name"
        )));
    } else if content == OutputContent::Report && recording::is_recording(path) {
        bail!("{name} is a recording, which this would destroy; remove it first");
    }
    Ok(())
}
