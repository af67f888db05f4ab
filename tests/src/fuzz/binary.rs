//! A traced program's own file: its symbols, probes, types, lines and unwinding rules.

use std::fs;
use std::os::unix::fs::MetadataExt;

use tripline::plan::resolve::probe;
use tripline::plan::resolve::variable::Wanted;
use tripline::spec;
use tripline::spec::event::{Location, SourceSpec};
use tripline::stacks::{History, KernelSymbols, MappingOrigin, SpaceChange, StackResolver};
use tripline_common::record::{Header, section};
use tripline_stream::model::catalog::{Catalog, EventKind, EventType};
use tripline_stream::model::mapping::Mapping;
use tripline_stream::model::record::{RecordWriter, Section};
use tripline_stream::model::stream::Block;

use super::outputs;
use crate::fixture;

const BASE: u64 = 0x10_0000;

pub fn elf(input: &[u8]) -> bool {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    fs::write(&file, input).unwrap();
    let path = file.path().display();
    let resolve = |text: String| probe::resolve(&spec::parse(&text).unwrap()[0], None).ok()?;
    resolve(format!("usdt:{path}:shapes:seen")).map(|it| it.fields());
    for text in [format!("uretprobe:{path}:visit"), format!("uprobe:{path}:visit+4")] {
        resolve(text).inspect(|it| it.announce("visit"));
    }
    let routed = resolve(format!("uprobe:{path}:visit")).is_some_and(|probe| {
        let watch = spec::parse("mem:arg0->next->cells[1].bits").unwrap().remove(0);
        let SourceSpec::Watchpoint(watch) = watch.source else { unreachable!() };
        let Location::Variable(variable) = &watch.location else { unreachable!() };
        let route = |cast| probe.route(0, &Wanted { variable, cast, is_code: false }).is_ok();
        route(None) & route(Some("shape"))
    });

    let found = file.as_file().metadata().unwrap();
    let mapping = Mapping {
        range: BASE..BASE + 0x4000,
        offset: 0,
        executable: true,
        device: found.dev(),
        inode: found.ino(),
        path: file.path().into(),
    };
    let mut history = History::new(true);
    history.apply(0, 1, SpaceChange::Exec);
    history.apply(
        0,
        1,
        SpaceChange::Map(mapping, MappingOrigin::Recorded { build_id: Vec::new() }),
    );
    let kernel = KernelSymbols::Recorded { table: Default::default(), shift: 0 };
    let block = StackResolver::new(history, kernel, Vec::new(), true).apply(hits());
    let is_named = block.frames.iter().any(|frame| frame.line.is_some());
    let event = EventType { name: "hit".into(), kind: EventKind::Sampled, fields: Vec::new() };
    outputs::check_lines(&Catalog { events: vec![event], ..Catalog::default() }, &[block]);
    routed && is_named
}

/// Throughout the start of the file, each with a stack to unwind.
fn hits() -> Block {
    let mut records = Vec::new();
    for address in (BASE + 0x200..BASE + 0x500).step_by(24) {
        let words = address.to_ne_bytes().repeat(40);
        RecordWriter::new(&mut records, Header { ts: 1, pid: 1, ..Header::default() }, &[])
            .section(Section::whole(section::USER_REGS, 0, &words[..32]))
            .section(Section::whole(section::STACK_COPY, 0, &words));
    }
    Block { records: records.into(), ..Block::default() }
}

pub fn elf_seeds() -> Vec<Vec<u8>> {
    ["shapes-dwarf4", "shapes-dwarf5"].map(|name| fs::read(fixture(name)).unwrap()).into()
}
