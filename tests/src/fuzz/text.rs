//! What users type, and the kernel's `format` files.

use tripline::host::kernel::tracefs::Tracefs;
use tripline::options::values;
use tripline::plan::resolve::tracepoint;
use tripline::{host, spec};
use tripline_common::record::Header;
use tripline_stream::filter::Expression;
use tripline_stream::model::catalog::{Catalog, EventType};
use tripline_stream::model::record::RecordWriter;
use tripline_stream::model::stream::Block;
use tripline_stream::{filter, spans};

use super::{outputs, split};

/// An event with a field of each kind.
const FORMAT: &str = "name: all\nID: 1\nformat:
\tfield:int pid;\toffset:8;\tsize:4;\tsigned:1;
\tfield:u8 flags;\toffset:12;\tsize:1;\tsigned:0;
\tfield:bool ok;\toffset:13;\tsize:1;\tsigned:0;
\tfield:void * at;\toffset:16;\tsize:8;\tsigned:0;
\tfield:char name[16];\toffset:24;\tsize:16;\tsigned:0;
\tfield:unsigned long args[2];\toffset:40;\tsize:16;\tsigned:0;
\tfield:__data_loc char[] path;\toffset:56;\tsize:4;\tsigned:0;

print fmt: \"pid=%d\", REC->pid\n";

fn seeds(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

fn block_of(payload: &[u8]) -> Block {
    let mut records = Vec::new();
    RecordWriter::new(&mut records, Header::default(), payload);
    Block { records: records.into(), ..Block::default() }
}

pub fn events(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    let _ = (values::size(text), values::ring_size(text), values::duration(text));
    let _ = (values::unit(text), host::cpus::parse_list(text));
    let is_span = text.parse::<spans::Spec>().map(|span| span.events()).is_ok();
    match spec::parse(text) {
        Ok(events) => !events.is_empty(),
        Err(error) => !error.to_string().is_empty() && is_span,
    }
}

pub fn event_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        "sched:sched_switch,syscalls:sys_enter_*,r101,cycles:upp",
        "{cpu-clock/freq=99,call-graph=dwarf/,cpu/event=0x3c,umask=1/k}:D",
        "mem:0x1000/8:rw,mem:ns::a.b[2]->c@libc.so.6/4:wu/name=\"a,b\",type=T/",
        "uprobe:/bin/sh:main+4/arg0=str/,uretprobe:libc:malloc,usdt:a:b:c,kprobe:do_exit",
        "block:block_rq_issue(dev,sector)..block:block_rq_complete(dev,sector)",
    ])
}

/// An expression, and after a NUL the payload that it judges.
pub fn filter(input: &[u8]) -> bool {
    let (text, payload) = split(input);
    let event = tracepoint::from_format("fuzz", FORMAT).unwrap().event;
    let judge = || -> Result<_, filter::Error> {
        let own = [Expression::parse(&String::from_utf8_lossy(text))?];
        let _ = filter::for_counting(&event, &own, &[]);
        let compiled = filter::compile(&event, &own, &[])?;
        Ok(compiled.map(|it| it.verdict(&block_of(payload).records().next().unwrap())))
    };
    judge().map_err(|error| error.to_string()).is_ok()
}

pub fn filter_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        "pid < -1 || !(flags & 0x4) && ok == 1\0\x01\x02\x03\x04\x05\x06",
        "name ~ \"a*[b-d]?\" && path != '/x\"y'\0aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
        "args[1] >= 18446744073709551615 || task.comm == sh || cpu != 0",
    ])
}

/// A `format` file, and after a NUL a payload to print by it.
pub fn format(input: &[u8]) -> bool {
    let (text, payload) = split(input);
    let Ok(found) = tracepoint::from_format("fuzz", &String::from_utf8_lossy(text)) else {
        return false;
    };
    let events: Vec<EventType> = vec![found.event];
    outputs::check_lines(&Catalog { events, ..Catalog::default() }, &[block_of(payload)]);
    true
}

/// One from each of this kernel's systems.
pub fn format_seeds() -> Vec<Vec<u8>> {
    let tracefs = Tracefs::find().unwrap();
    let mut all = tracepoint::all(&tracefs).unwrap();
    all.dedup_by(|a, b| a.0 == b.0);
    let texts = all.iter().filter_map(|(system, name)| tracefs.format(system, name).unwrap());
    let payload = Vec::from_iter(0..96);
    texts.chain([FORMAT.into()]).map(|text| [text.as_bytes(), &payload].concat()).collect()
}
