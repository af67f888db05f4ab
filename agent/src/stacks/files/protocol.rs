//! The messages between the agent and a reader process: JSON on a socket, with files attached.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::SystemTime;

use rustix::io::retry_on_intr;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tripline_stream::model::mapping::Mapping;

use super::local::FileVersion;
use crate::stacks::missing::NoSymbols;

/// A message has room for the longest path, with each byte written as a number.
const MAX_MESSAGE_LEN: usize = 20 << 10;
/// A reply carries at most a binary, its debug file, and the file that `dwz` shares.
pub const MAX_FILES: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteMapping {
    pub id: u64,
    pub mapping: Mapping,
    pub tid: u32,
    pub at: SystemTime,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum FileRequest {
    /// Opens the file. Neither this nor `Release` has a reply.
    Hold,
    Release,
    Identify,
    Copy,
}

#[derive(Serialize, Deserialize)]
pub enum FileReply {
    Progress,
    Version(FileVersion),
    /// Says which of the three files are attached.
    Copies([bool; MAX_FILES]),
    Failed(NoSymbols),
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

/// Returns `None` once the other end has closed, and when nothing comes in time.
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
