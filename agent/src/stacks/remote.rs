//! Files on a filesystem that can hang. Any call on one, even `close`, may sleep beyond the reach
//! of signals, and a thread in such a sleep keeps its process from ending. So the agent never has
//! one open: a process for each filesystem holds them, and sends copies.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tripline_stream::model::mapping::Mapping;

use super::files::Version;
use super::reader;
use super::unnamed::Unnamed;
use crate::sys::detached;

/// How long a reader may show no progress. After that nothing waits for it until it has answered.
const PATIENCE: Duration = Duration::from_secs(1);
const MAX_READERS: usize = 64;
/// Room for the requests about all that was mapped before the capture began.
const QUEUE_LEN: usize = 4 << 20;
/// Holds the longest path, written as numbers.
const MAX_MESSAGE_LEN: usize = 20 << 10;
/// A binary, its debug file, and the file that `dwz` shares.
const MAX_FILES: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Wanted {
    pub id: u64,
    pub mapping: Mapping,
    pub tid: u32,
    pub at: SystemTime,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// These two have no reply.
    Hold,
    Release,
    Identify,
    Copy,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress,
    Version(Version),
    /// Which of the three files come with it.
    Copies([bool; MAX_FILES]),
    Failed(Unnamed),
}

pub fn send(
    socket: &OwnedFd,
    message: &impl Serialize,
    files: &[BorrowedFd],
    flags: SendFlags,
) -> Option<()> {
    let text = serde_json::to_vec(message).ok()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let flags = flags | SendFlags::NOSIGNAL;
    retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(&text)], &mut control, flags))
        .ok()
        .map(drop)
}

/// `None` at the end, and when nothing comes in time.
pub fn receive<T: DeserializeOwned>(socket: &OwnedFd, flags: RecvFlags) -> Option<(T, Vec<File>)> {
    let mut text = vec![0; MAX_MESSAGE_LEN];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let call = || net::recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut control, flags);
    let len = retry_on_intr(call).ok()?.bytes;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            files.extend(descriptors.map(File::from));
        }
    }
    Some((serde_json::from_slice(&text[..len]).ok()?, files))
}

/// The agent's end of a reader, which exits once that is closed and its filesystem lets it.
struct Reader {
    socket: OwnedFd,
    /// The request whose reply is overdue, and the file that it is about.
    overdue: Mutex<Option<(Request, u64)>>,
}

impl Reader {
    fn start() -> std::io::Result<Self> {
        let (socket, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
        sockopt::set_socket_send_buffer_size_force(&socket, QUEUE_LEN)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, QUEUE_LEN))?;
        detached::run(c"tripline-files", vec![theirs.as_raw_fd()], || reader::serve(&theirs))?;
        Ok(Self { socket, overdue: Mutex::default() })
    }

    fn tell(&self, request: Request, wanted: &Wanted) -> Option<()> {
        send(&self.socket, &(request, wanted), &[], SendFlags::DONTWAIT)
    }

    fn ask(&self, request: Request, wanted: &Wanted) -> Option<(Reply, Vec<File>)> {
        let mut overdue = self.overdue.lock().ok()?;
        let reply = |flags| {
            let mut replies = std::iter::from_fn(|| receive(&self.socket, flags));
            replies.find(|(reply, _)| !matches!(reply, Reply::Progress))
        };
        if let Some(earlier) = *overdue {
            let late = reply(RecvFlags::DONTWAIT)?;
            *overdue = None;
            if earlier == (request, wanted.id) {
                return Some(late);
            }
        }
        self.tell(request, wanted)?;
        let answer = reply(RecvFlags::empty());
        *overdue = answer.is_none().then_some((request, wanted.id));
        answer
    }
}

#[derive(Default)]
pub struct Readers {
    by_device: HashMap<u64, Weak<Reader>>,
    last_id: u64,
}

impl Readers {
    /// It does not wait for the file to be opened.
    pub fn hold(
        &mut self,
        mapping: &Mapping,
        tid: u32,
        at: SystemTime,
    ) -> Result<Arc<RemoteFile>, Unnamed> {
        self.by_device.retain(|_, it| it.strong_count() > 0);
        let reader = match self.by_device.get(&mapping.device).and_then(Weak::upgrade) {
            Some(reader) => reader,
            None if self.by_device.len() >= MAX_READERS => return Err(Unnamed::NoReader),
            None => Arc::new(Reader::start().map_err(|_| Unnamed::NoReader)?),
        };
        self.by_device.insert(mapping.device, Arc::downgrade(&reader));
        self.last_id += 1;
        let wanted = Wanted { id: self.last_id, mapping: mapping.clone(), tid, at };
        // If there is no room for this, the file is opened at the first question about it.
        reader.tell(Request::Hold, &wanted);
        Ok(Arc::new(RemoteFile { reader, wanted, version: OnceLock::new() }))
    }
}

pub struct RemoteFile {
    reader: Arc<Reader>,
    wanted: Wanted,
    version: OnceLock<Result<Version, Unnamed>>,
}

impl RemoteFile {
    pub fn version(&self) -> Result<Version, Unnamed> {
        if let Some(&known) = self.version.get() {
            return known;
        }
        let version = match self.reader.ask(Request::Identify, &self.wanted).ok_or(Unnamed::Hung)?.0
        {
            Reply::Version(version) => Ok(version),
            Reply::Failed(cause) => Err(cause),
            _ => Err(Unnamed::Damaged),
        };
        *self.version.get_or_init(|| version)
    }

    /// Copies in memory of the binary and its debug files.
    pub fn copies(&self) -> Result<[Option<File>; MAX_FILES], Unnamed> {
        match self.reader.ask(Request::Copy, &self.wanted).ok_or(Unnamed::Hung)? {
            (Reply::Copies(sent), files)
                if files.len() == sent.iter().filter(|&&it| it).count() =>
            {
                let mut files = files.into_iter();
                Ok(sent.map(|is_sent| is_sent.then(|| files.next()).flatten()))
            }
            (Reply::Failed(cause), _) => Err(cause),
            _ => Err(Unnamed::NoDescriptor),
        }
    }
}

impl Drop for RemoteFile {
    fn drop(&mut self) {
        self.reader.tell(Request::Release, &self.wanted);
    }
}
