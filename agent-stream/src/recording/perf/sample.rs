//! The kernel's samples, which `perf_output_sample` lays out as their event's attribute asks.

use perf_event_open_sys::bindings as abi;
use tripline_common::record::{Header, flag, section};

use super::records::RawRecord;
use crate::model::catalog::TRACEPOINT_PREFIX;
use crate::model::record::{RecordWriter, Section};
use crate::perf_format::PERIOD_SECTION;
use crate::wire::ByteCursor;

/// A CPU, task or user that the file does not give.
pub const UNKNOWN: u32 = u32::MAX;
const FREQ: u64 = 1 << 10;
const SAMPLE_ID_ALL: u64 = 1 << 18;
/// perf's numbers for the registers of a `USER_REGS` section.
const REGISTERS: [u32; 4] =
    if cfg!(target_arch = "x86_64") { [8, 7, 6, 8] } else { [32, 31, 29, 30] };

#[derive(Clone, Copy)]
pub struct Attribute {
    pub kind: u32,
    pub config: u64,
    period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    watchpoint_type: u32,
    watchpoint_address: u64,
    branch_type: u64,
    registers: u64,
}

impl Attribute {
    /// Every version of `perf_event_attr` extends the one before.
    pub fn read(from: &mut ByteCursor) -> Option<Self> {
        let (kind, size) = (from.u32()?, from.u32()?.max(abi::PERF_ATTR_SIZE_VER0));
        let mut rest = ByteCursor(from.take(size as usize - 8)?);
        let [config, period, sample_type, read_format, flags, wakeup_and_type, watchpoint_address] =
            rest.words()?;
        let [_, branch_type, registers] = [(); 3].map(|()| rest.u64().unwrap_or(0));
        Some(Self {
            kind,
            config,
            period,
            sample_type,
            read_format,
            flags,
            watchpoint_type: (wakeup_and_type >> 32) as u32,
            watchpoint_address,
            branch_type,
            registers,
        })
    }

    /// Whether the event exists only to carry side-band records, and has no samples.
    pub fn is_dummy(&self) -> bool {
        self.kind == abi::PERF_TYPE_SOFTWARE && self.config == u64::from(abi::PERF_COUNT_SW_DUMMY)
    }

    /// Why the file's samples of this event cannot give a true answer, if they cannot.
    pub fn limitation(&self) -> Option<&'static str> {
        if self.period == 0 {
            Some("was only counted, as in a group with :S, and its counts are not read")
        } else if !self.has(abi::PERF_SAMPLE_TIME) {
            Some("was sampled without times, so order, rates and spans mean nothing; use -T")
        } else {
            None
        }
    }

    pub fn is_data_watchpoint(&self) -> bool {
        self.kind == abi::PERF_TYPE_BREAKPOINT && self.watchpoint_type != abi::HW_BREAKPOINT_X
    }

    pub fn has_stacks(&self) -> bool {
        self.has(abi::PERF_SAMPLE_CALLCHAIN)
    }

    pub fn copies_stacks(&self) -> bool {
        self.has(abi::PERF_SAMPLE_STACK_USER)
    }

    #[inline]
    fn has(&self, part: u32) -> bool {
        self.sample_type & u64::from(part) != 0
    }

    fn words(&self, parts: u32) -> usize {
        (self.sample_type & u64::from(parts)).count_ones() as usize
    }

    #[inline]
    fn word(&self, from: &mut ByteCursor, part: u32, otherwise: u64) -> Option<u64> {
        if self.has(part) { from.u64() } else { Some(otherwise) }
    }

    /// The id of a record's event. All events of a file have it in the same place.
    pub fn id(&self, raw: &RawRecord) -> Option<u64> {
        let words = raw.body.0.as_chunks().0;
        let (before, after) = if self.has(abi::PERF_SAMPLE_IDENTIFIER) {
            (0, 0)
        } else {
            self.has(abi::PERF_SAMPLE_ID).then_some(())?;
            let first = abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME;
            let last = abi::PERF_SAMPLE_STREAM_ID | abi::PERF_SAMPLE_CPU;
            (self.words(first | abi::PERF_SAMPLE_ADDR), self.words(last))
        };
        let word = match raw.kind {
            abi::PERF_RECORD_SAMPLE => words.get(before),
            _ => words.iter().nth_back(after),
        };
        word.map(|&word| u64::from_le_bytes(word))
    }

    /// The time and the CPU at the end of a record that is not a sample.
    pub fn trailer(&self, body: &[u8]) -> Option<(u64, u32)> {
        (self.flags & SAMPLE_ID_ALL != 0).then_some(())?;
        let ids = abi::PERF_SAMPLE_ID | abi::PERF_SAMPLE_STREAM_ID;
        let all = abi::PERF_SAMPLE_TIME | ids | abi::PERF_SAMPLE_CPU | abi::PERF_SAMPLE_IDENTIFIER;
        let from = &mut ByteCursor(&body[body.len().checked_sub(8 * self.words(all))?..]);
        let ts = self.word(from, abi::PERF_SAMPLE_TIME, 0)?;
        from.take(8 * self.words(ids))?;
        Some((ts, self.word(from, abi::PERF_SAMPLE_CPU, u64::MAX)? as u32))
    }

    /// Appends a sample as a record that still lacks its name, and returns its time and CPU.
    /// `native` says whether its registers are this machine's kind.
    pub fn convert(
        &self,
        raw: RawRecord,
        event: u16,
        native: bool,
        out: &mut Vec<u8>,
    ) -> Option<(u64, u32)> {
        let from = &mut { raw.body };
        self.word(from, abi::PERF_SAMPLE_IDENTIFIER, 0)?;
        let ip = from.take(8 * self.words(abi::PERF_SAMPLE_IP))?;
        let task = self.word(from, abi::PERF_SAMPLE_TID, u64::MAX)?;
        let ts = self.word(from, abi::PERF_SAMPLE_TIME, 0)?;
        let unused = abi::PERF_SAMPLE_ADDR | abi::PERF_SAMPLE_ID | abi::PERF_SAMPLE_STREAM_ID;
        from.take(8 * self.words(unused))?;
        let cpu = self.word(from, abi::PERF_SAMPLE_CPU, u64::MAX)? as u32;
        let period = self.word(from, abi::PERF_SAMPLE_PERIOD, self.period)?;
        if self.has(abi::PERF_SAMPLE_READ) {
            self.skip_counts(from)?;
        }
        let chain_len = self.word(from, abi::PERF_SAMPLE_CALLCHAIN, 0)?;
        let chain = from.take((chain_len as usize).checked_mul(8)?)?;
        let entry_len = if self.has(abi::PERF_SAMPLE_RAW) { from.u32()? } else { 0 };
        let entry = from.take(entry_len as usize)?;
        let copied = if native && self.copies_stacks() { self.copied_stack(from) } else { None };

        let is_tracepoint = self.kind == abi::PERF_TYPE_TRACEPOINT;
        let mode = u32::from(raw.misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK;
        let in_kernel = mode == abi::PERF_RECORD_MISC_KERNEL;
        let flags = if in_kernel && !is_tracepoint { flag::KERNEL_MODE } else { 0 };
        let (pid, tid) = (task as u32, (task >> 32) as u32);
        let header = Header { ts, event, flags, tid, pid, uid: UNKNOWN, cpu, ..Header::default() };
        let word =
            if self.kind == abi::PERF_TYPE_BREAKPOINT { self.watchpoint_address } else { period };
        let payload = match is_tracepoint {
            true => entry.get(TRACEPOINT_PREFIX..).unwrap_or_default(),
            false => &word.to_le_bytes(),
        };
        let mut record = RecordWriter::new(out, header, payload);
        // With every hit sampled, a period is whatever the tracepoint gave to `__perf_count`.
        let skips_hits = self.flags & FREQ != 0 || self.period > 1;
        if skips_hits && (is_tracepoint || self.kind == abi::PERF_TYPE_BREAKPOINT) {
            record.section(Section::whole(PERIOD_SECTION, 0, &period.to_le_bytes()));
        }
        if self.has_stacks() {
            put_chain(&mut record, chain);
        } else if !is_tracepoint && !ip.is_empty() {
            let kind = if in_kernel { section::KERNEL_STACK } else { section::USER_STACK };
            record.section(Section::whole(kind, 0, ip));
        }
        if let Some((registers, stack)) = copied {
            record.section(Section::whole(section::USER_REGS, 0, registers.as_flattened()));
            record.section(Section::whole(section::STACK_COPY, 0, stack));
        }
        Some((ts, cpu))
    }

    fn skip_counts(&self, from: &mut ByteCursor) -> Option<()> {
        let words = |parts: u32| u64::from((self.read_format & u64::from(parts)).count_ones());
        let times = abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING;
        let members = if words(abi::PERF_FORMAT_GROUP) == 1 { from.u64()? } else { 1 };
        let each = 1 + words(abi::PERF_FORMAT_ID | abi::PERF_FORMAT_LOST);
        from.take(8 * (words(times) + each * members.min(1 << 16)) as usize).map(drop)
    }

    fn copied_stack<'a>(&self, from: &mut ByteCursor<'a>) -> Option<([[u8; 8]; 4], &'a [u8])> {
        if self.has(abi::PERF_SAMPLE_BRANCH_STACK) {
            let words = |part: u32| usize::from(self.branch_type & u64::from(part) != 0);
            let (branches, each) =
                (from.u64()?.min(1 << 16), 3 + words(abi::PERF_SAMPLE_BRANCH_COUNTERS));
            from.take(8 * (words(abi::PERF_SAMPLE_BRANCH_HW_INDEX) + each * branches as usize))?;
        }
        let kind = self.word(from, abi::PERF_SAMPLE_REGS_USER, 0)?;
        (kind == u64::from(abi::PERF_SAMPLE_REGS_ABI_64)).then_some(())?;
        let given = from.take(8 * self.registers.count_ones() as usize)?.as_chunks().0;
        let mut registers = [[0; 8]; 4];
        for (to, number) in registers.iter_mut().zip(REGISTERS) {
            // Only the registers in the mask are stored, so the bits below one give its position.
            *to = *given.get((self.registers & ((1 << number) - 1)).count_ones() as usize)?;
        }
        Some((registers, from.sized()?.get(..from.u64()? as usize)?))
    }
}

/// A chain is runs of addresses, each after a marker that says whose they are.
fn put_chain(record: &mut RecordWriter, chain: &[u8]) {
    let is_address = |word: &[u8; 8]| u64::from_le_bytes(*word) < abi::PERF_CONTEXT_MAX;
    for run in chain.as_chunks().0.chunk_by(|_, next| is_address(next)) {
        let kind = match u64::from_le_bytes(run[0]) {
            abi::PERF_CONTEXT_KERNEL => section::KERNEL_STACK,
            abi::PERF_CONTEXT_USER => section::USER_STACK,
            _ => continue,
        };
        record.section(Section::whole(kind, 0, run[1..].as_flattened()));
    }
}
