//! Unwinds and symbolizes stacks: replaces the raw stacks in a block's records by named frames.
//! `sideband` keeps a `history` of each process's `address_space`, and has `files` open what is
//! mapped. For each hit, `unwind` walks a copied stack by `cfi`, and `symbolize` names the
//! addresses from a `module` or from the `kernel`.

mod address_space;
mod cfi;
mod files;
mod history;
mod kernel;
mod missing;
mod module;
mod sideband;
mod symbolize;
mod unwind;

use std::sync::Arc;

use tripline_common::record::{Header, MAX_FRAMES, section, state};
use tripline_stream::model::record::{Record, RecordWriter, Section};
use tripline_stream::model::stream::Block;
use zerocopy::IntoBytes;

pub use self::address_space::AddressSpace;
pub use self::files::MappingOrigin;
pub use self::history::{History, SpaceChange, SpaceLookup};
pub use self::kernel::KernelSymbols;
use self::missing::NoSymbols;
pub use self::sideband::Sideband;
use self::symbolize::{StackDomain, Symbolizer};
use self::unwind::Unwinder;

/// Marks a user address as the interrupted instruction's own, rather than a return address.
const EXACT: u64 = 1 << 63;
const RAW_SECTIONS: [u16; 4] =
    [section::KERNEL_STACK, section::USER_STACK, section::USER_REGS, section::STACK_COPY];

/// A source of what each process had mapped, at the moment of any hit.
pub trait AddressSpaces {
    /// Prepares for hits that have already happened, none of them before `ts`.
    fn advance(&mut self, ts: u64);

    fn of(&mut self, hit: &Header) -> Option<Arc<AddressSpace>>;
}

/// The stage of the pipeline that unwinds and symbolizes each hit's stacks.
pub struct StackResolver<L> {
    pub address_spaces: L,
    symbolizer: Symbolizer,
    /// Whether each event is reported after the instruction that caused it.
    fires_after: Vec<bool>,
    unwound: Vec<u8>,
    /// The current hit's frames, as indexes into those of its block.
    indexes: Vec<u32>,
}

impl<L: AddressSpaces> StackResolver<L> {
    pub fn new(
        address_spaces: L,
        kernel: KernelSymbols,
        fires_after: Vec<bool>,
        unwinds: bool,
    ) -> Self {
        let symbolizer = Symbolizer::new(kernel, unwinds);
        Self { address_spaces, symbolizer, fires_after, unwound: vec![], indexes: vec![] }
    }

    pub fn apply(&mut self, block: Block) -> Block {
        let is_raw = |section: &Section| RAW_SECTIONS.contains(&section.kind);
        let has_stack = |record: &Record| record.sections().any(|section| is_raw(&section));
        let Some(first) = block.records().next() else { return block };
        self.address_spaces.advance(first.header.ts);
        self.symbolizer.now = first.header.ts;
        if !block.records().any(|record| has_stack(&record)) {
            return block;
        }
        let mut out = Vec::with_capacity(block.records.len());
        for record in block.records() {
            if !has_stack(&record) {
                out.extend_from_slice(record.bytes);
                continue;
            }
            let state = if self.resolve(&record) { state::WHOLE } else { state::CUT };
            let mut writer = RecordWriter::new(&mut out, record.header, record.payload());
            writer.section(Section {
                kind: section::FRAMES,
                index: 0,
                state,
                data: self.indexes.as_bytes(),
            });
            for section in record.sections().filter(|section| !is_raw(section)) {
                writer.section(section);
            }
        }
        Block { records: out.into(), frames: self.symbolizer.finish_block(), ..block }
    }

    /// Fills `indexes`, and tells whether the stack is whole.
    fn resolve(&mut self, record: &Record) -> bool {
        let [kernel, user, registers, copy] = RAW_SECTIONS.map(|kind| record.section(kind, 0));
        let exact = self.fires_after.get(usize::from(record.header.event)) != Some(&true);
        self.indexes.clear();
        if let Some(kernel) = kernel {
            self.symbolizer.symbolize(StackDomain::Kernel, kernel.data, exact, &mut self.indexes);
        }
        let mut is_whole =
            [kernel, user].iter().flatten().all(|stack| stack.data.len() < MAX_FRAMES * 8);
        // A kernel thread's user stack is empty.
        if user.filter(|stack| !stack.data.is_empty()).or(registers).is_none() {
            return is_whole;
        }
        let space = self.address_spaces.of(&record.header);
        let (pid, unknown) = (record.header.pid, AddressSpace::default());
        // A process outside the agent's PID namespace has no number, and nothing is known of it.
        let cause = space.as_ref().map_or((pid != 0).then_some(NoSymbols::NoMappings), |space| {
            space.is_cut.then_some(NoSymbols::TooManyMappings)
        });
        if let Some(cause) = cause {
            self.symbolizer.modules.warnings.note(format_args!("process {pid}"), cause);
        }
        let space = space.as_deref().unwrap_or(&unknown);
        let (mut stack, copy) = (
            user.map_or(&[][..], |section| section.data),
            copy.map_or(&[][..], |section| section.data),
        );
        if let Some(unwinder) = registers.and_then(|registers| Unwinder::new(registers.data, copy))
        {
            let modules = &mut self.symbolizer.modules;
            self.unwound.clear();
            if stack.is_empty() {
                is_whole &= unwinder.unwind(space, modules, &mut self.unwound);
            } else {
                unwinder.add_skipped_caller(stack, space, modules, &mut self.unwound);
            }
            stack = &self.unwound;
        }
        self.symbolizer.symbolize(StackDomain::User(space), stack, exact, &mut self.indexes);
        is_whole
    }
}
