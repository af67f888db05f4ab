//! A launched command: forked first, so that events can be armed on it, and run afterwards.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::net::{SendFlags, send};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::sys::process;
use crate::sys::process::Exec;
pub use crate::sys::process::{Exit, Inherited};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {command:?}")]
    CannotRun { command: OsString, source: io::Error },
    #[error("cannot start or follow a child process")]
    Process(#[from] io::Error),
}

impl Error {
    /// The status that `env` exits with for the same failure.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::CannotRun { source, .. } if source.kind() == io::ErrorKind::NotFound => 127,
            Self::CannotRun { .. } => 126,
            Self::Process(_) => 125,
        }
    }
}

/// A child process. Its descriptor is a pidfd, which is readable once it has ended. Dropping it
/// ends a child that is still held, and leaves a released one running.
pub struct Child {
    pid: Pid,
    pidfd: OwnedFd,
    program: PathBuf,
    gate: Option<UnixStream>,
    exit: Option<Exit>,
}

impl Child {
    /// Forks for a command, which must not be empty. If the agent dies first, it never runs.
    pub fn hold(
        command: &[OsString],
        inherited: &Inherited,
        stdout_to_stderr: bool,
    ) -> Result<Self, Error> {
        let cannot_run = |source| Error::CannotRun { command: command[0].clone(), source };
        let c_string =
            |text: &OsStr| CString::new(text.as_bytes()).map_err(|nul| cannot_run(nul.into()));
        let program = find_program(&command[0]).map_err(cannot_run)?;
        let arguments: Vec<_> =
            command.iter().map(|word| c_string(word)).collect::<Result<_, _>>()?;
        let path = c_string(program.as_os_str())?;
        let is_text = is_text(&program);
        let exec =
            Exec { inherited, program: &path, arguments: &arguments, stdout_to_stderr, is_text };
        Ok(Self::fork(Some(exec), program)?)
    }

    /// A process that runs nothing, to try events on.
    pub fn disposable() -> io::Result<Self> {
        Self::fork(None, PathBuf::new())
    }

    fn fork(exec: Option<Exec>, program: PathBuf) -> io::Result<Self> {
        let (pid, gate) = process::fork_held(exec)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Self { pid, pidfd, program, gate: Some(gate), exit: None })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// The file that it runs.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Lets it run, and returns once its `execve` has succeeded or failed.
    pub fn release(&mut self) -> Result<(), Error> {
        let Some(mut gate) = self.gate.take() else { return Ok(()) };
        let mut errno = [0; 4];
        // Either call fails if a signal has ended the child already, which `wait` then reports.
        if send(&gate, b"!", SendFlags::NOSIGNAL).is_err() || gate.read_exact(&mut errno).is_err() {
            return Ok(());
        }
        self.wait()?;
        let source = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
        Err(Error::CannotRun { command: self.program.clone().into(), source })
    }

    /// Does nothing to a child that has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }

    pub fn wait(&mut self) -> Result<Exit, Error> {
        let exit = self.exit.map_or_else(|| process::reap(self.pid), Ok)?;
        Ok(*self.exit.insert(exit))
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.gate.is_some() {
            self.signal(Signal::KILL);
            let _ = self.wait();
        }
    }
}

/// Shells run a file without `#!` as a script, but not a damaged or foreign executable.
fn is_text(program: &Path) -> bool {
    let mut head = Vec::new();
    let is_read = program.is_file()
        && File::open(program).and_then(|file| file.take(80).read_to_end(&mut head)).is_ok();
    let mut first_line = head.iter().take_while(|&&byte| byte != b'\n');
    is_read && first_line.all(|&byte| byte != 0) && !head.starts_with(&object::elf::ELFMAG)
}

/// Searches `PATH`. This is done before the fork, so that a trace shows one `execve`.
pub fn find_program(name: &OsStr) -> io::Result<PathBuf> {
    let runnable = |path: PathBuf| {
        rustix::fs::access(&path, rustix::fs::Access::EXEC_OK)?;
        if path.is_dir() { Err(io::Error::from(rustix::io::Errno::ISDIR)) } else { Ok(path) }
    };
    if name.is_empty() || name.as_bytes().contains(&b'/') {
        return runnable(name.into());
    }
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let candidates =
        std::env::split_paths(&search).map(|directory| Path::new(".").join(directory).join(name));
    let mut refusal = io::Error::new(io::ErrorKind::NotFound, "not found in PATH");
    for candidate in candidates.filter(|candidate| candidate.is_file()) {
        match runnable(candidate) {
            Ok(program) => return Ok(program),
            Err(error) => refusal = error,
        }
    }
    Err(refusal)
}
