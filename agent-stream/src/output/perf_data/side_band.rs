//! The records from which perf learns the names of threads and frames.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use perf_event_open_sys::bindings as abi;
use tripline_common::record::{COMM_LEN, Header};
use zerocopy::IntoBytes;

use super::{put_record, put_string};
use crate::model::record::Record;
use crate::model::stream::Frame;

const PAGE: u64 = 4096;
const BUILD_ID_LEN: usize = 20;
const MAX_KERNEL_NAME_LEN: usize = 255;
const READ_EXECUTE: u32 = 5;
const PRIVATE: u32 = 2;

/// What perf has been told so far.
#[derive(Default)]
pub struct SideBand {
    names: HashMap<u32, (u32, [u8; COMM_LEN])>,
    /// For each pid and page that has been mapped, a frame that lies in it.
    pages: HashMap<(u32, u64), Arc<Frame>>,
    /// Where kernel symbols start.
    symbols: HashSet<u64>,
}

/// A record that perf sorts among the samples, by the time at its end.
pub fn put_timed(
    out: &mut Vec<u8>,
    (kind, misc): (u32, u32),
    (header, id): (&Header, u64),
    write: impl FnOnce(&mut Vec<u8>),
) {
    put_record(out, kind, misc, |out| {
        write(out);
        out.extend([header.pid, header.tid].as_bytes());
        out.extend([header.ts, header.cpu.into(), id].as_bytes());
    });
}

impl SideBand {
    pub fn name(&mut self, out: &mut Vec<u8>, record: &Record, id: u64) {
        let header = &record.header;
        let name = (header.pid, record.padded_comm());
        if self.names.insert(header.tid, name) != Some(name) {
            put_timed(out, (abi::PERF_RECORD_COMM, 0), (header, id), |out| {
                out.extend([header.pid, header.tid].as_bytes());
                put_string(out, record.comm());
            });
        }
    }

    pub fn frame(&mut self, out: &mut Vec<u8>, at: (&Header, u64), frame: &Arc<Frame>) {
        if frame.kernel { self.kernel_symbol(out, at, frame) } else { self.page(out, at, frame) }
    }

    /// The extent of a mapping is not known, so each page that a frame lies in is mapped alone.
    fn page(&mut self, out: &mut Vec<u8>, at @ (header, _): (&Header, u64), frame: &Arc<Frame>) {
        let file_page = |frame: &Frame| frame.file_offset.map(|offset| offset & !(PAGE - 1));
        let key = (header.pid, frame.ip & !(PAGE - 1));
        let is_same = |known: &Arc<Frame>| {
            Arc::ptr_eq(known, frame)
                || (&known.module, file_page(known)) == (&frame.module, file_page(frame))
        };
        let (Some(module), Some(offset)) = (&frame.module, file_page(frame)) else { return };
        if self.pages.get(&key).is_some_and(is_same) {
            return;
        }
        self.pages.insert(key, frame.clone());
        // With a build id, perf refuses a file that has changed since.
        let (mut misc, mut identity) = (abi::PERF_RECORD_MISC_USER, [0; 4 + BUILD_ID_LEN]);
        if let len @ 1..=BUILD_ID_LEN = frame.build_id.len() {
            misc |= abi::PERF_RECORD_MISC_MMAP_BUILD_ID;
            identity[0] = len as u8;
            identity[4..][..len].copy_from_slice(&frame.build_id);
        }
        put_timed(out, (abi::PERF_RECORD_MMAP2, misc), at, |out| {
            out.extend([header.pid, header.tid].as_bytes());
            out.extend([key.1, PAGE, offset].as_bytes());
            out.extend(identity);
            out.extend([READ_EXECUTE, PRIVATE].as_bytes());
            put_string(out, module.as_bytes());
        });
    }

    /// Left to itself, perf would name kernel frames after whichever kernel it runs on.
    ///
    /// `machine__process_ksymbol_register` makes an object of each new range, named after the
    /// range's first symbol, and `--sort dso` joins objects of one name. So the module's name goes
    /// first. Of three symbols with one range, perf's red-black tree finds the second.
    fn kernel_symbol(&mut self, out: &mut Vec<u8>, at: (&Header, u64), frame: &Frame) {
        let start = frame.ip.wrapping_sub(frame.offset);
        if let Some(name) = frame.symbol.as_ref().filter(|_| self.symbols.insert(start)) {
            let module = frame.module.as_deref().filter(|&module| module != "[kernel]");
            for name in [module.unwrap_or("[kernel.kallsyms]"), name, name] {
                put_timed(out, (abi::PERF_RECORD_KSYMBOL, 0), at, |out| {
                    out.extend([start, frame.symbol_size.into()].as_bytes());
                    put_string(out, &name.as_bytes()[..name.len().min(MAX_KERNEL_NAME_LEN)]);
                });
            }
        }
    }
}
