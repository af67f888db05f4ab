//! Gives a span to the thread that its start is about.

use foldhash::HashMap;
use tripline_common::record::{COMM_LEN, Header, flag, section};
use zerocopy::FromBytes;

use super::rule::SubjectFields;
use crate::decode::{Value, value};
use crate::model::record::Record;

const MAX_THREADS: usize = 1 << 17;
const UNKNOWN_UID: u32 = u32::MAX;

/// The process and user of each thread that has been seen running, for starts that do not say.
#[derive(Default)]
pub struct Threads(HashMap<u32, [u32; 2]>);

impl Threads {
    pub fn note(&mut self, header: &Header) {
        if self.0.len() == MAX_THREADS {
            self.0.clear();
        }
        self.0.insert(header.tid, [header.pid, header.uid]);
    }

    /// The start's header, with its subject in place of the task that was running.
    pub fn header_of(&self, subject: &SubjectFields, start: &Record) -> Header {
        let named = start.section(section::SUBJECT, 0);
        let [tid, pid, uid] =
            named.and_then(|it| FromBytes::read_from_bytes(it.data).ok()).unwrap_or_else(|| {
                let tid = value(&subject.tid, start).as_integer().unwrap_or(0) as u32;
                let [pid, uid] = self.0.get(&tid).copied().unwrap_or([0, UNKNOWN_UID]);
                [tid, pid, uid]
            });
        let mut comm = [0; COMM_LEN];
        if let Some(Value::Text { bytes, .. }) = subject.comm.as_ref().map(|it| value(it, start)) {
            comm.iter_mut().zip(bytes).for_each(|(to, byte)| *to = *byte);
        }
        let flags = start.header.flags & !(flag::HARDIRQ | flag::SOFTIRQ);
        Header { tid, pid, uid, comm, flags, ..start.header }
    }
}
