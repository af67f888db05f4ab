//! Replaces the raw stacks in a block's records by frames with names.

mod files;
mod history;
mod kernel;
mod layout;
mod module;
mod reader;
mod remote;
mod sideband;
mod symbolize;
mod unnamed;
mod unwind;

use std::sync::Arc;

use tripline_common::record::{Header, MAX_FRAMES, section, state};
use tripline_stream::model::record::{Record, RecordWriter, Section};
use tripline_stream::model::stream::Block;
use zerocopy::IntoBytes;

pub use self::history::{Change, History, Lookup};
pub use self::kernel::KernelNames;
pub use self::layout::{Layout, Origin};
pub use self::sideband::Sideband;
use self::symbolize::{Names, Space};
use self::unnamed::Unnamed;
use self::unwind::Walk;

/// Marks a user address as the interrupted instruction's own, rather than a return address.
const EXACT: u64 = 1 << 63;
const RAW_SECTIONS: [u16; 4] =
    [section::KERNEL_STACK, section::USER_STACK, section::USER_REGS, section::STACK_COPY];

/// What processes had mapped.
pub trait Layouts {
    /// Prepares for hits that have already happened, none of them before `ts`.
    fn advance(&mut self, ts: u64);

    fn of(&mut self, hit: &Header) -> Option<Arc<Layout>>;
}

pub struct Stacks<L> {
    pub layouts: L,
    names: Names,
    /// For each event, whether it is reported after the instruction that caused it.
    fires_after: Vec<bool>,
    unwound: Vec<u8>,
    indexes: Vec<u32>,
}

impl<L: Layouts> Stacks<L> {
    pub fn new(layouts: L, kernel: KernelNames, fires_after: Vec<bool>, unwinds: bool) -> Self {
        let names = Names::new(kernel, unwinds);
        Self { layouts, names, fires_after, unwound: vec![], indexes: vec![] }
    }

    pub fn apply(&mut self, block: Block) -> Block {
        let is_raw = |it: &Section| RAW_SECTIONS.contains(&it.kind);
        let has_stack = |record: &Record| record.sections().any(|it| is_raw(&it));
        let Some(first) = block.records().next() else { return block };
        self.layouts.advance(first.header.ts);
        self.names.now = first.header.ts;
        if !block.records().any(|it| has_stack(&it)) {
            return block;
        }
        let mut out = Vec::with_capacity(block.records.len());
        for record in block.records() {
            if !has_stack(&record) {
                out.extend_from_slice(record.bytes);
                continue;
            }
            let state = if self.name(&record) { state::WHOLE } else { state::CUT };
            let mut writer = RecordWriter::new(&mut out, record.header, record.payload());
            writer.section(Section {
                kind: section::FRAMES,
                index: 0,
                state,
                data: self.indexes.as_bytes(),
            });
            for section in record.sections().filter(|it| !is_raw(it)) {
                writer.section(section);
            }
        }
        Block { records: out.into(), frames: self.names.finish_block(), ..block }
    }

    /// Fills `indexes`, and tells whether the stack is whole.
    fn name(&mut self, record: &Record) -> bool {
        let [kernel, user, registers, copy] = RAW_SECTIONS.map(|kind| record.section(kind, 0));
        let exact = self.fires_after.get(usize::from(record.header.event)) != Some(&true);
        self.indexes.clear();
        if let Some(kernel) = kernel {
            self.names.append(Space::Kernel, kernel.data, exact, &mut self.indexes);
        }
        let mut is_whole = [kernel, user].iter().flatten().all(|it| it.data.len() < MAX_FRAMES * 8);
        if user.or(registers).is_none() {
            return is_whole;
        }
        let layout = self.layouts.of(&record.header);
        let (pid, unknown) = (record.header.pid, Layout::default());
        // A process outside the agent's PID namespace has no number, and nothing is known of it.
        let cause = layout.as_ref().map_or((pid != 0).then_some(Unnamed::NoMappings), |it| {
            it.is_cut.then_some(Unnamed::TooManyMappings)
        });
        if let Some(cause) = cause {
            self.names.modules.warnings.note(format_args!("process {pid}"), cause);
        }
        let layout = layout.as_deref().unwrap_or(&unknown);
        let (mut stack, copy) =
            (user.map_or(&[][..], |it| it.data), copy.map_or(&[][..], |it| it.data));
        if let Some(walk) = registers.and_then(|it| Walk::new(it.data, copy)) {
            let modules = &mut self.names.modules;
            self.unwound.clear();
            if stack.is_empty() {
                is_whole &= walk.unwind(layout, modules, &mut self.unwound);
            } else {
                walk.mend(stack, layout, modules, &mut self.unwound);
            }
            stack = &self.unwound;
        }
        self.names.append(Space::User(layout), stack, exact, &mut self.indexes);
        is_whole
    }
}
