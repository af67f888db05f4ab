//! Parses the kernel's side-band records of tasks and mappings, from a live ring or from a file.
//!
//! `enum perf_event_type` in `include/uapi/linux/perf_event.h` gives their layouts.

use perf_event_open_sys::bindings as abi;

use crate::model::mapping::{Mapping, path_of};
use crate::model::record::until_nul;
use crate::wire::ByteCursor;

pub enum TaskRecord<'a> {
    /// `PERF_RECORD_COMM`: a thread has a new name.
    Comm { pid: u32, tid: u32, name: &'a [u8], is_exec: bool },
    /// `PERF_RECORD_FORK`. perf synthesizes one for each task that was there when it started.
    Fork { pid: u32, tid: u32, parent: u32, parent_tid: u32, is_synthesized: bool },
    /// `PERF_RECORD_EXIT`.
    Exit { pid: u32, tid: u32 },
    /// `PERF_RECORD_MMAP` or `PERF_RECORD_MMAP2`.
    Mmap(MmapRecord<'a>),
}

#[derive(Default)]
pub struct MmapRecord<'a> {
    pub pid: u32,
    pub tid: u32,
    pub offset: u64,
    pub name: &'a [u8],
    /// A record has either this, or a device and an inode.
    pub build_id: Option<&'a [u8]>,
    start: u64,
    len: u64,
    device: u64,
    inode: u64,
    is_data: bool,
}

impl<'a> TaskRecord<'a> {
    /// `body` follows the record's header. `None` for another kind, or a record that is too short.
    pub fn parse(kind: u32, misc: u32, body: &'a [u8]) -> Option<Self> {
        let body = &mut ByteCursor(body);
        let pid = body.u32()?;
        Some(match kind {
            abi::PERF_RECORD_COMM => {
                let is_exec = misc & abi::PERF_RECORD_MISC_COMM_EXEC != 0;
                Self::Comm { pid, tid: body.u32()?, name: until_nul(body.0), is_exec }
            }
            abi::PERF_RECORD_FORK => {
                let (parent, tid, parent_tid) = (body.u32()?, body.u32()?, body.u32()?);
                let is_synthesized = misc & abi::PERF_RECORD_MISC_FORK_EXEC != 0;
                Self::Fork { pid, tid, parent, parent_tid, is_synthesized }
            }
            abi::PERF_RECORD_EXIT => {
                let (_parent, tid) = (body.u32()?, body.u32()?);
                Self::Exit { pid, tid }
            }
            abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2 => {
                let (tid, [start, len, offset]) = (body.u32()?, body.words()?);
                let is_data = misc & abi::PERF_RECORD_MISC_MMAP_DATA != 0;
                let mut mmap =
                    MmapRecord { pid, tid, start, len, offset, is_data, ..MmapRecord::default() };
                if kind == abi::PERF_RECORD_MMAP2 {
                    let mut identity = ByteCursor(body.take(32)?);
                    if misc & abi::PERF_RECORD_MISC_MMAP_BUILD_ID != 0 {
                        let len = identity.u32()? as u8;
                        mmap.build_id = identity.take(len.min(20).into());
                    } else {
                        mmap.device = rustix::fs::makedev(identity.u32()?, identity.u32()?);
                        mmap.inode = identity.u64()?;
                    }
                }
                Self::Mmap(MmapRecord { name: until_nul(body.0), ..mmap })
            }
            _ => return None,
        })
    }
}

impl MmapRecord<'_> {
    /// The mapping, unless it holds data or its range is impossible.
    pub fn code(&self) -> Option<Mapping> {
        let &Self { start, len, offset, device, inode, .. } = self;
        let (range, path) = (start..start.checked_add(len)?, path_of(self.name));
        let mapping = Mapping { range, offset, executable: true, device, inode, path };
        (!self.is_data && len > 0).then_some(mapping)
    }
}
