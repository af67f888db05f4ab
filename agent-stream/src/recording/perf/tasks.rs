//! Names tasks and reads their mappings, from side-band records once they are in time order.

use std::mem::offset_of;

use foldhash::HashMap;
use tripline_common::record::{COMM_LEN, Header};

use super::SIDE_BAND;
use super::sample::UNKNOWN;
use crate::model::mapping::Mapping;
use crate::model::record::{Record, Records};
use crate::perf_format::task_record::TaskRecord;

const KERNEL_IMAGE: &[u8] = b"[kernel.kallsyms]";

/// Something that changes what addresses mean.
pub enum MemoryChange {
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

pub struct TaskNames {
    names: HashMap<u32, [u8; COMM_LEN]>,
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
}

fn comm(name: &[u8]) -> [u8; COMM_LEN] {
    std::array::from_fn(|at| name.get(at).copied().unwrap_or(0))
}

impl TaskNames {
    pub(super) fn new(build_ids: HashMap<Vec<u8>, Vec<u8>>) -> Self {
        Self { names: HashMap::from_iter([(0, comm(b"swapper"))]), build_ids }
    }

    /// The records, named and without the side band. `changed` gets a time, a pid and a change.
    pub fn apply(
        &mut self,
        merged: &[u8],
        mut changed: impl FnMut(u64, u32, MemoryChange),
    ) -> Vec<u8> {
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

    fn side_band(&mut self, record: &Record) -> Option<(u32, MemoryChange)> {
        let (kind, misc) = (u32::from(record.header.event - SIDE_BAND), record.header.uid);
        match TaskRecord::parse(kind, misc, record.payload())? {
            TaskRecord::Comm { pid, tid, name, is_exec } => {
                self.names.insert(tid, comm(name));
                is_exec.then_some((pid, MemoryChange::Exec))
            }
            TaskRecord::Fork { pid, tid, parent, parent_tid, is_synthesized } => {
                match self.names.get(&parent_tid).copied() {
                    Some(name) => self.names.insert(tid, name),
                    None => self.names.remove(&tid),
                };
                (!is_synthesized && pid != parent).then_some((pid, MemoryChange::Fork { parent }))
            }
            TaskRecord::Exit { pid, tid } => (pid == tid).then_some((pid, MemoryChange::Exit)),
            TaskRecord::Mmap(mmap) => {
                let build_id = |name| {
                    let listed = self.build_ids.get(name).map(Vec::as_slice);
                    mmap.build_id.or(listed).unwrap_or_default().to_vec()
                };
                let change = if mmap.pid == UNKNOWN {
                    let symbol = String::from_utf8_lossy(mmap.name.strip_prefix(KERNEL_IMAGE)?);
                    let build_id = build_id(KERNEL_IMAGE);
                    MemoryChange::Kernel { symbol: symbol.into(), address: mmap.offset, build_id }
                } else {
                    MemoryChange::Map { mapping: mmap.code()?, build_id: build_id(mmap.name) }
                };
                Some((mmap.pid, change))
            }
        }
    }
}
