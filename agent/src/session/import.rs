//! Replays a `perf.data` file through the merger and the stack stage of a live capture.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use tripline_stream::loss::counter::{MAX_COUNT, StreamCounter};
use tripline_stream::loss::{Cause, Summary};
use tripline_stream::merge::{Flush, Merger};
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::{Block, Frame};
use tripline_stream::recording::perf::{BatchEnd, MemoryChange, PerfFile, TaskNames};
use tripline_stream::recording::{Error, Faults, Input, Replay};

use crate::enrich::pointees::Pointees;
use crate::host::kernel::kallsyms::Kallsyms;
use crate::plan::resolve::tracepoint;
use crate::stacks::{
    History, KernelSymbols, MappingOrigin, SpaceChange, SpaceLookup, StackResolver,
};

pub struct Import {
    file: PerfFile,
    batch: Vec<u8>,
    merger: Merger,
    merged: VecDeque<Bytes>,
    tasks: TaskNames,
    stacks: StackResolver<History>,
    /// Whether kernel addresses are from another boot, in which modules lay elsewhere.
    is_shifted: bool,
    pointees: Option<Pointees>,
    counter: StreamCounter,
    summary: Option<Summary>,
    faults: Faults,
    ended: bool,
}

impl Import {
    pub fn open(input: Input, merger: Merger) -> Result<Self, Error> {
        let describe =
            |system: &str, format: &str| Some(tracepoint::from_format(system, format).ok()?.event);
        let file = PerfFile::open(input, describe)?;
        Ok(Self {
            batch: Vec::new(),
            merger,
            merged: VecDeque::new(),
            tasks: file.tasks(),
            stacks: stacks(&file, History::new(true), Kallsyms::default(), 0),
            is_shifted: false,
            pointees: None,
            counter: StreamCounter::new(file.catalog.events.len()),
            summary: None,
            faults: Faults::default(),
            ended: false,
            file,
        })
    }

    fn merge_batch(&mut self) -> Result<(), Error> {
        let until = self.file.read_batch(&mut self.batch)?;
        self.merger.push(0, &self.batch);
        let mut emit = |records| self.merged.push_back(records);
        match until {
            BatchEnd::Full => {}
            BatchEnd::Round { watermark, held_by } => {
                self.merger.flush(Flush::Round { watermark, held_by }, &mut emit);
            }
            BatchEnd::End => {
                self.merger.flush(Flush::Final, &mut emit);
                self.file.faults().for_each(|fault| self.faults.add(fault));
                self.ended = true;
            }
        }
        while self.merger.is_full() {
            self.merger.flush(Flush::Half, &mut emit);
        }
        Ok(())
    }

    fn enrich(&mut self, merged: &[u8]) -> Block {
        let records = self.tasks.apply(merged, |ts, pid, memory| {
            let history = &mut self.stacks.address_spaces;
            let change = match memory {
                MemoryChange::Fork { parent } => SpaceChange::Fork { parent },
                MemoryChange::Exec => SpaceChange::Exec,
                MemoryChange::Exit => SpaceChange::Exit,
                MemoryChange::Map { mapping, build_id } => {
                    if !matches!(history.at(pid, u64::MAX), SpaceLookup::Known(_)) {
                        history.apply(ts, pid, SpaceChange::Exec);
                    }
                    SpaceChange::Map(mapping, MappingOrigin::Recorded { build_id })
                }
                MemoryChange::Kernel { symbol, address, build_id } => {
                    let catalog = &self.file.catalog;
                    let pointees = Pointees::new(catalog);
                    let has_frames = catalog.stacks
                        || catalog.events.iter().any(|event| event.kind.tracepoint().is_none());
                    if (has_frames || pointees.is_some())
                        && let Some((table, shift)) =
                            kernel_symbols(catalog, &symbol, address, &build_id)
                    {
                        let history = std::mem::replace(history, History::new(true));
                        self.stacks = stacks(&self.file, history, table, shift);
                        self.is_shifted = shift != 0;
                        self.pointees = pointees.filter(|_| shift == 0);
                    }
                    return;
                }
            };
            history.apply(ts, pid, change);
        });
        let wall_offset = self.file.wall_offset();
        let mut block =
            self.stacks.apply(Block { records: records.into(), wall_offset, frames: vec![] });
        for frame in block.frames.iter_mut().filter(|frame| self.is_shifted && frame.kernel) {
            if frame.module.as_deref() != Some("[kernel]") {
                *frame = Arc::new(Frame { ip: frame.ip, kernel: true, ..Frame::default() });
            }
        }
        if let Some(pointees) = &mut self.pointees {
            block = pointees.apply(block);
        }
        block.records().for_each(|record| self.counter.pass(&record));
        block
    }

    fn final_counts(&self) -> Summary {
        let mut summary = self.counter.summary();
        for (event, counts) in (0..).zip(&mut summary.events) {
            if let Some(lost) = self.file.lost(event) {
                counts.lost.insert(Cause::RingFull, lost.min(MAX_COUNT));
                counts.hits = counts.emitted + counts.total_lost();
            }
        }
        summary
    }
}

fn stacks(
    file: &PerfFile,
    history: History,
    table: Kallsyms,
    shift: u64,
) -> StackResolver<History> {
    let kernel = KernelSymbols::Recorded { table, shift };
    StackResolver::new(history, kernel, file.fires_after(), file.copies_stacks())
}

/// The running kernel's symbols and how far it lies from the recorded one, if it is the same build.
fn kernel_symbols(
    catalog: &Catalog,
    symbol: &str,
    address: u64,
    build_id: &[u8],
) -> Option<(Kallsyms, u64)> {
    let is_same = match build_id {
        [] => rustix::system::uname().release().to_bytes() == catalog.kernel.as_bytes(),
        id => memchr::memmem::find(&std::fs::read("/sys/kernel/notes").ok()?, id).is_some(),
    };
    (is_same && address != 0).then_some(())?;
    let table = Kallsyms::load("/proc".as_ref()).ok()?;
    let here = table.named(symbol).next()?.address;
    Some((table, here.wrapping_sub(address)))
}

impl Replay for Import {
    fn catalog(&self) -> &Catalog {
        &self.file.catalog
    }

    /// Names and mappings build up from the start, so nothing can be passed over.
    fn skip_outside(&mut self, _: RangeInclusive<u64>) {}

    fn next_block(&mut self) -> Result<Option<Block>, Error> {
        while self.merged.is_empty() && !self.ended {
            self.merge_batch()?;
        }
        let block = self.merged.pop_front().map(|merged| self.enrich(&merged));
        self.summary = block.is_none().then(|| self.final_counts());
        Ok(block)
    }

    fn input(&self) -> &Input {
        self.file.input()
    }

    fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    fn faults(&self) -> &Faults {
        &self.faults
    }
}
