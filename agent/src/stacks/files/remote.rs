//! Files on a filesystem that can hang. Any call on one, even `close`, may sleep beyond the reach
//! of signals, and a thread in such a sleep keeps its process from ending. So the agent never has
//! one open: a process for each filesystem holds them, and sends copies.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use tripline_stream::model::mapping::Mapping;

use super::local::FileVersion;
use super::protocol::{FileReply, FileRequest, MAX_FILES, RemoteMapping, receive, send};
use super::reader;
use crate::stacks::missing::NoSymbols;
use crate::sys::detached;

/// How long a reader may show no progress. After that nothing waits for it until it has answered.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_READERS: usize = 64;
/// The socket's buffer has room for the requests about all that was mapped before the capture
/// began.
const QUEUE_LEN: usize = 4 << 20;

/// The agent's end of a reader, which exits once that is closed and its filesystem lets it.
struct ReaderProcess {
    socket: OwnedFd,
    /// The request whose reply is overdue, and the file that it is about.
    overdue: Mutex<Option<(FileRequest, u64)>>,
}

impl ReaderProcess {
    fn start() -> std::io::Result<Self> {
        let (socket, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(REPLY_TIMEOUT))?;
        sockopt::set_socket_send_buffer_size_force(&socket, QUEUE_LEN)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, QUEUE_LEN))?;
        detached::run(c"tripline-files", vec![theirs.as_raw_fd()], || reader::serve(&theirs))?;
        Ok(Self { socket, overdue: Mutex::default() })
    }

    fn tell(&self, request: FileRequest, remote: &RemoteMapping) -> Option<()> {
        send(&self.socket, &(request, remote), &[], SendFlags::DONTWAIT)
    }

    fn ask(&self, request: FileRequest, remote: &RemoteMapping) -> Option<(FileReply, Vec<File>)> {
        let mut overdue = self.overdue.lock().ok()?;
        let reply = |flags| {
            let mut replies = std::iter::from_fn(|| receive(&self.socket, flags));
            replies.find(|(reply, _)| !matches!(reply, FileReply::Progress))
        };
        if let Some(earlier) = *overdue {
            let late = reply(RecvFlags::DONTWAIT)?;
            *overdue = None;
            if earlier == (request, remote.id) {
                return Some(late);
            }
        }
        self.tell(request, remote)?;
        let answer = reply(RecvFlags::empty());
        *overdue = answer.is_none().then_some((request, remote.id));
        answer
    }
}

#[derive(Default)]
pub struct Readers {
    by_device: HashMap<u64, Weak<ReaderProcess>>,
    last_id: u64,
}

impl Readers {
    /// Tells the reader of the mapping's filesystem to open the file, and does not wait for that.
    pub fn hold(
        &mut self,
        mapping: &Mapping,
        tid: u32,
        at: SystemTime,
    ) -> Result<Arc<RemoteFile>, NoSymbols> {
        self.by_device.retain(|_, reader| reader.strong_count() > 0);
        let reader = match self.by_device.get(&mapping.device).and_then(Weak::upgrade) {
            Some(reader) => reader,
            None if self.by_device.len() >= MAX_READERS => return Err(NoSymbols::NoReader),
            None => Arc::new(ReaderProcess::start().map_err(|_| NoSymbols::NoReader)?),
        };
        self.by_device.insert(mapping.device, Arc::downgrade(&reader));
        self.last_id += 1;
        let remote = RemoteMapping { id: self.last_id, mapping: mapping.clone(), tid, at };
        // If there is no room for this, the file is opened at the first question about it.
        reader.tell(FileRequest::Hold, &remote);
        Ok(Arc::new(RemoteFile { reader, remote, version: OnceLock::new() }))
    }
}

pub struct RemoteFile {
    reader: Arc<ReaderProcess>,
    remote: RemoteMapping,
    version: OnceLock<Result<FileVersion, NoSymbols>>,
}

impl RemoteFile {
    pub fn version(&self) -> Result<FileVersion, NoSymbols> {
        if let Some(&known) = self.version.get() {
            return known;
        }
        let version =
            match self.reader.ask(FileRequest::Identify, &self.remote).ok_or(NoSymbols::Hung)?.0 {
                FileReply::Version(version) => Ok(version),
                FileReply::Failed(cause) => Err(cause),
                _ => Err(NoSymbols::Damaged),
            };
        *self.version.get_or_init(|| version)
    }

    /// Fetches copies, in memory, of the binary and its debug files.
    pub fn copies(&self) -> Result<[Option<File>; MAX_FILES], NoSymbols> {
        match self.reader.ask(FileRequest::Copy, &self.remote).ok_or(NoSymbols::Hung)? {
            (FileReply::Copies(sent), files)
                if files.len() == sent.iter().filter(|&&is_sent| is_sent).count() =>
            {
                let mut files = files.into_iter();
                Ok(sent.map(|is_sent| is_sent.then(|| files.next()).flatten()))
            }
            (FileReply::Failed(cause), _) => Err(cause),
            _ => Err(NoSymbols::NoDescriptor),
        }
    }
}

impl Drop for RemoteFile {
    fn drop(&mut self) {
        self.reader.tell(FileRequest::Release, &self.remote);
    }
}
