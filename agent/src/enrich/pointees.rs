//! Names the kernel functions and constant strings that tracepoints' fields point at.

use foldhash::HashMap;
use tripline_common::record::section;
use tripline_stream::decode::Integer;
use tripline_stream::decode::print::{Pointee, Print};
use tripline_stream::model::catalog::{Catalog, EventType};
use tripline_stream::model::record::{RecordWriter, Section};
use tripline_stream::model::stream::Block;

use crate::host::kernel::tracefs::Tracefs;
use crate::stacks::KernelSymbols;

const MAX_CACHED_SYMBOLS: usize = 1 << 14;

struct Pointer {
    field: u16,
    address: Integer,
    to: Pointee,
}

pub struct Pointees {
    /// The pointer fields of each event.
    pointers: Vec<Vec<Pointer>>,
    pub kernel: KernelSymbols,
    symbols: HashMap<u64, Option<String>>,
    strings: HashMap<u64, String>,
}

impl Pointees {
    /// Makes one for the running kernel, unless no event has such a field.
    pub fn new(catalog: &Catalog) -> Option<Self> {
        let pointers: Vec<_> = catalog.events.iter().map(pointers).collect();
        pointers.iter().flatten().next()?;
        let has_strings = pointers.iter().flatten().any(|pointer| pointer.to == Pointee::String);
        let strings = has_strings.then(constant_strings).flatten().unwrap_or_default();
        Some(Self {
            pointers,
            kernel: KernelSymbols::Listed(None),
            symbols: HashMap::default(),
            strings,
        })
    }

    pub fn apply(&mut self, block: Block) -> Block {
        let mut out = Vec::with_capacity(2 * block.records.len());
        for record in block.records() {
            let Some(pointers @ [_, ..]) = self
                .pointers
                .get(tripline_common::record::meta::catalog_index(record.header.event))
                .map(Vec::as_slice)
            else {
                out.extend_from_slice(record.bytes);
                continue;
            };
            let mut writer = RecordWriter::new(&mut out, record.header, record.payload());
            record.sections().for_each(|section| _ = writer.section(section));
            for pointer in pointers {
                // A page fault's `%ps` is often a user address.
                let is_kernel = |address: &u64| address >> 63 == 1;
                let Some(address) = pointer.address.bits(record.payload()).filter(is_kernel) else {
                    continue;
                };
                let text = match pointer.to {
                    Pointee::String => self.strings.get(&address),
                    Pointee::Symbol => (self.symbols.entry(address))
                        .or_insert_with(|| symbol(&mut self.kernel, address))
                        .as_ref(),
                };
                if let Some(text) = text {
                    writer.section(Section::whole(
                        section::POINTEE,
                        pointer.field,
                        text.as_bytes(),
                    ));
                }
            }
        }
        if self.symbols.len() > MAX_CACHED_SYMBOLS {
            self.symbols.clear();
        }
        Block { records: out.into(), ..block }
    }
}

fn pointers(event: &EventType) -> Vec<Pointer> {
    let wanted = Print::of(event).map(|print| print.pointees()).unwrap_or_default();
    let pointer = |(field, to): (usize, Pointee)| {
        Some(Pointer { field: field as u16, address: Integer::of(&event.fields[field])?, to })
    };
    wanted.into_iter().filter_map(pointer).collect()
}

fn symbol(kernel: &mut KernelSymbols, address: u64) -> Option<String> {
    let frame = kernel.frame(address, 0);
    Some(format!("{}+{:#x}", frame.symbol?, frame.offset))
}

/// The kernel lists them as `0xffffffff82825f24 : "thaw_processes"`.
fn constant_strings() -> Option<HashMap<u64, String>> {
    let table = Tracefs::find().ok()?.read("printk_formats").ok()??;
    let entry = |line: &str| {
        let (address, quoted) = line.strip_prefix("0x")?.split_once(" : \"")?;
        Some((u64::from_str_radix(address, 16).ok()?, quoted.strip_suffix('"')?.to_owned()))
    };
    Some(table.lines().filter_map(entry).collect())
}
