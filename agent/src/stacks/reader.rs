//! The process that opens and reads the files of one filesystem that can hang.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foldhash::HashMap;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{RecvFlags, SendFlags};

use super::files::{Held, HeldFile, HeldFiles};
use super::layout::{Origin, Region};
use super::remote::{Reply, Request, Wanted, receive, send};
use super::unnamed::Unnamed;
use crate::host::available;

/// The agent hears of progress after each.
const PIECE_LEN: usize = 256 << 10;

pub fn serve(socket: &OwnedFd) {
    let (mut files, mut regions) = (HeldFiles::for_reader(), HashMap::default());
    while let Some(((request, wanted), _)) = receive(socket, RecvFlags::empty()) {
        let Wanted { id, mapping, tid, at } = wanted;
        if request == Request::Release {
            regions.remove(&id);
            continue;
        }
        let region =
            regions.entry(id).or_insert_with(|| Region::new(mapping, Origin::Live { tid, at }));
        files.hold(region);
        let answer = match request {
            Request::Hold | Request::Release => continue,
            Request::Identify => held(region).map(|it| (Reply::Version(it.version), vec![])),
            Request::Copy => copies(region, socket),
        };
        let (reply, copies) = answer.unwrap_or_else(|cause| (Reply::Failed(cause), vec![]));
        send(socket, &reply, &Vec::from_iter(copies.iter().map(AsFd::as_fd)), SendFlags::empty());
    }
}

fn held(region: &Region) -> Result<Arc<HeldFile>, Unnamed> {
    match region.file() {
        Held::Local(held) => Ok(held),
        Held::Lost(cause) => Err(cause),
        _ => Err(Unnamed::Gone),
    }
}

fn copies(region: &Region, socket: &OwnedFd) -> Result<(Reply, Vec<File>), Unnamed> {
    held(region)?.read(region, |binary| {
        let binary = binary.map_err(|_| Unnamed::Damaged)?;
        let files = binary.files();
        let copies = files.into_iter().flatten().map(|it| copy(it, socket));
        Ok((Reply::Copies(files.map(|it| it.is_some())), copies.collect::<Result<_, _>>()?))
    })?
}

fn copy(file: &File, socket: &OwnedFd) -> Result<File, Unnamed> {
    let len = file.metadata().map_err(|_| Unnamed::Damaged)?.len();
    if len > available::memory() / 4 {
        return Err(Unnamed::TooLarge);
    }
    let copy = memfd_create("copy", MemfdFlags::CLOEXEC).map_err(|_| Unnamed::NoDescriptor)?;
    let (copy, mut buffer) = (File::from(copy), vec![0; PIECE_LEN]);
    for offset in (0..len).step_by(PIECE_LEN) {
        let piece = &mut buffer[..PIECE_LEN.min((len - offset) as usize)];
        file.read_exact_at(piece, offset).map_err(|_| Unnamed::Damaged)?;
        copy.write_all_at(piece, offset).map_err(|_| Unnamed::TooLarge)?;
        send(socket, &Reply::Progress, &[], SendFlags::DONTWAIT);
    }
    Ok(copy)
}
