//! The process that opens and reads the files of one filesystem that can hang.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{RecvFlags, SendFlags};

use super::local::{HeldFile, LocalFiles, MappingOrigin};
use super::protocol::{FileReply, FileRequest, RemoteMapping, receive, send};
use crate::host::available;
use crate::stacks::missing::NoSymbols;

/// A file is copied in pieces of this size, and the agent hears of progress after each.
const PIECE_LEN: usize = 256 << 10;

pub fn serve(socket: &OwnedFd) {
    let (mut files, mut by_id) = (LocalFiles::new(), HashMap::default());
    while let Some(((request, remote), _)) = receive(socket, RecvFlags::empty()) {
        let RemoteMapping { id, mapping, tid, at } = remote;
        if request == FileRequest::Release {
            by_id.remove(&id);
            continue;
        }
        let origin = MappingOrigin::Live { tid, at };
        let share = || files.get(&mapping).or_else(|| files.open(&mapping, &origin));
        let held = by_id.entry(id).or_insert_with(share);
        let file =
            || held.clone().map_or_else(|| HeldFile::open(&mapping, &origin).map(Arc::new), Ok);
        let answer = match request {
            FileRequest::Hold | FileRequest::Release => continue,
            FileRequest::Identify => file().map(|file| (FileReply::Version(file.version), vec![])),
            FileRequest::Copy => file().and_then(|file| copies(&file, &mapping.path, socket)),
        };
        let (reply, copies) = answer.unwrap_or_else(|cause| (FileReply::Failed(cause), vec![]));
        send(socket, &reply, &Vec::from_iter(copies.iter().map(AsFd::as_fd)), SendFlags::empty());
    }
}

fn copies(
    file: &HeldFile,
    path: &Path,
    socket: &OwnedFd,
) -> Result<(FileReply, Vec<File>), NoSymbols> {
    file.read(path, |binary| {
        let binary = binary.map_err(|_| NoSymbols::Damaged)?;
        let files = binary.files();
        let copies = files.into_iter().flatten().map(|file| copy(file, socket));
        Ok((FileReply::Copies(files.map(|file| file.is_some())), copies.collect::<Result<_, _>>()?))
    })?
}

fn copy(file: &File, socket: &OwnedFd) -> Result<File, NoSymbols> {
    let len = file.metadata().map_err(|_| NoSymbols::Damaged)?.len();
    if len > available::memory() / 4 {
        return Err(NoSymbols::TooLarge);
    }
    let copy = memfd_create("copy", MemfdFlags::CLOEXEC).map_err(|_| NoSymbols::NoDescriptor)?;
    let (copy, mut buffer) = (File::from(copy), vec![0; PIECE_LEN]);
    for offset in (0..len).step_by(PIECE_LEN) {
        let piece = &mut buffer[..PIECE_LEN.min((len - offset) as usize)];
        file.read_exact_at(piece, offset).map_err(|_| NoSymbols::Damaged)?;
        copy.write_all_at(piece, offset).map_err(|_| NoSymbols::TooLarge)?;
        send(socket, &FileReply::Progress, &[], SendFlags::DONTWAIT);
    }
    Ok(copy)
}
