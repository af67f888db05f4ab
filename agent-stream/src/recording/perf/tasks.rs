//! Names tasks and reads their mappings, from side-band records once they are in time order.

use std::mem::offset_of;

use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;
use tripline_common::record::{COMM_LEN, Header};

use super::SIDE_BAND;
use super::sample::UNKNOWN;
use crate::model::mapping::{Mapping, path_of};
use crate::model::record::{Record, Records, until_nul};
use crate::recording::wire::Cursor;

const KERNEL_IMAGE: &[u8] = b"[kernel.kallsyms]";

/// Something that changes what addresses mean.
pub enum Memory {
    Fork {
        parent: u32,
    },
    Exec,
    Exit,
    Map {
        mapping: Mapping,
        build_id: Vec<u8>,
    },
    /// Where one of the kernel's symbols was.
    Kernel {
        symbol: String,
        address: u64,
        build_id: Vec<u8>,
    },
}

pub struct Tasks {
    names: HashMap<u32, [u8; COMM_LEN]>,
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
}

fn comm(name: &[u8]) -> [u8; COMM_LEN] {
    std::array::from_fn(|at| name.get(at).copied().unwrap_or(0))
}

impl Tasks {
    pub(super) fn new(build_ids: HashMap<Vec<u8>, Vec<u8>>) -> Self {
        Self { names: HashMap::from_iter([(0, comm(b"swapper"))]), build_ids }
    }

    /// The records, named and without the side band. `changed` gets a time, a pid and a change.
    pub fn apply(&mut self, merged: &[u8], mut changed: impl FnMut(u64, u32, Memory)) -> Vec<u8> {
        let mut out = Vec::with_capacity(merged.len());
        for record in Records::new(merged) {
            if record.header.event >= SIDE_BAND {
                if let Some((pid, change)) = self.side_band(&record) {
                    changed(record.header.ts, pid, change);
                }
                continue;
            }
            let name_at = out.len() + offset_of!(Header, comm);
            out.extend_from_slice(record.bytes);
            if !record.is_meta() {
                // perf's spelling for a task that it has no name for.
                let tid = record.header.tid;
                let name = self
                    .names
                    .entry(tid)
                    .or_insert_with(|| comm(format!(":{}", tid as i32).as_bytes()));
                out[name_at..][..COMM_LEN].copy_from_slice(name);
            }
        }
        out
    }

    fn side_band(&mut self, record: &Record) -> Option<(u32, Memory)> {
        let (kind, misc) = (u32::from(record.header.event - SIDE_BAND), record.header.uid);
        let body = &mut Cursor(record.payload());
        let (pid, second) = (body.u32()?, body.u32()?);
        let change = match kind {
            abi::PERF_RECORD_COMM => {
                self.names.insert(second, comm(until_nul(body.0)));
                (misc & abi::PERF_RECORD_MISC_COMM_EXEC != 0).then_some(Memory::Exec)
            }
            abi::PERF_RECORD_FORK => {
                let (tid, parent_tid) = (body.u32()?, body.u32()?);
                // perf makes up a fork for each task that was already there, and marks it so.
                let is_real = misc & abi::PERF_RECORD_MISC_FORK_EXEC == 0;
                match self.names.get(&parent_tid).copied() {
                    Some(name) => self.names.insert(tid, name),
                    None => self.names.remove(&tid),
                };
                (is_real && pid != second).then_some(Memory::Fork { parent: second })
            }
            abi::PERF_RECORD_EXIT => (body.u32()? == pid).then_some(Memory::Exit),
            _ => self.mapping(kind, misc, pid, body),
        };
        Some((pid, change?))
    }

    fn mapping(&self, kind: u32, misc: u32, pid: u32, body: &mut Cursor) -> Option<Memory> {
        let [start, len, offset] = body.words()?;
        let (mut device, mut inode, mut own_id) = (0, 0, None);
        if kind == abi::PERF_RECORD_MMAP2 {
            let mut identity = Cursor(body.take(32)?);
            if misc & abi::PERF_RECORD_MISC_MMAP_BUILD_ID != 0 {
                let len = identity.u32()? as u8;
                own_id = identity.take(len.min(20).into());
            } else {
                device = rustix::fs::makedev(identity.u32()?, identity.u32()?);
                inode = identity.u64()?;
            }
        }
        let name = until_nul(body.0);
        let build_id = |name| {
            own_id.or(self.build_ids.get(name).map(|id| &id[..])).unwrap_or_default().to_vec()
        };
        if pid == UNKNOWN {
            let symbol = String::from_utf8_lossy(name.strip_prefix(KERNEL_IMAGE)?).into();
            return Some(Memory::Kernel {
                symbol,
                address: offset,
                build_id: build_id(KERNEL_IMAGE),
            });
        }
        let (range, path) = (start..start.checked_add(len)?, path_of(name));
        let mapping = Mapping { range, offset, executable: true, device, inode, path };
        (misc & abi::PERF_RECORD_MISC_MMAP_DATA == 0 && len > 0)
            .then(|| Memory::Map { mapping, build_id: build_id(name) })
    }
}
