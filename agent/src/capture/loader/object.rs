//! One capture's maps, and any number of instances of the programs that use them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aya::maps::{MapData, MapError};
use aya_log::EbpfLogger;
use aya_obj::generated::{BPF_PSEUDO_MAP_FD, BPF_PSEUDO_MAP_VALUE, bpf_prog_type};
use aya_obj::{Map, ProgramSection};
use tripline_common::settings::{Settings, feature};
use tripline_stream::filter::compiled::Filter;
use tripline_stream::model::record::until_nul;
use zerocopy::IntoBytes;

use super::footprint::Footprint;
use super::template::Template;
use crate::capture::{Error, KernelLog};
use crate::sys::bpf;
use crate::sys::mapping::SharedMemory;

/// Each instance replaces these maps with its own.
const SETTINGS: &str = ".rodata.settings";
const TESTS: &str = "TESTS";
const TRANSITIONS: &str = "TRANSITIONS";
const CALLEES: &str = "CALLEES";

const TASKS: &str = "TASKS";

/// The opcode that loads a map's address.
const LOAD_IMMEDIATE_64: u8 = 0x18;

/// The room that a capture needs in one of the maps that `agent-ebpf/src/maps.rs` leaves unsized.
pub struct MapSize {
    pub name: &'static str,
    pub entries: u32,
    /// Bytes that are added to the declared key and value.
    pub extra_key_len: usize,
    pub extra_value_len: usize,
}

impl MapSize {
    pub fn new(name: &'static str, entries: u32) -> Self {
        Self { name, entries, extra_key_len: 0, extra_value_len: 0 }
    }
}

pub struct LoadedObject {
    template: Arc<Template>,
    maps: HashMap<String, Arc<MapData>>,
    pub footprint: Arc<Footprint>,
}

impl LoadedObject {
    /// Creates the maps. `marks` is another capture's table of tasks, if this one can share it.
    pub fn load(sizes: &[MapSize], marks: Option<Arc<MapData>>) -> Result<Self, Error> {
        let (template, footprint) = (Template::shared()?, Arc::<Footprint>::default());
        let mut maps = HashMap::from_iter(marks.map(|table| (TASKS.to_owned(), table)));
        for (name, definition) in &template.object.maps {
            if maps.contains_key(name) || name == CALLEES || name == SETTINGS {
                continue;
            }
            let mut definition = definition.clone();
            if let Map::Legacy(map) = &mut definition
                && let Some(size) = sizes.iter().find(|size| size.name == name)
            {
                map.def.max_entries = size.entries;
                map.def.key_size += size.extra_key_len as u32;
                map.def.value_size += size.extra_value_len as u32;
            }
            // A map that this capture does not use must still exist.
            definition.set_max_entries(definition.max_entries().max(1));
            let map = create(name, definition.clone(), definition.data(), &footprint)?;
            maps.insert(name.clone(), Arc::new(map));
        }
        Ok(Self { template, maps, footprint })
    }

    pub fn marks(&self) -> Arc<MapData> {
        self.maps[TASKS].clone()
    }

    pub fn map(&self, name: &str) -> BorrowedFd<'_> {
        self.maps[name].fd().as_fd()
    }

    /// Maps the first entries of an array of `T` into this process.
    pub fn mmap<T>(&self, name: &str, entries: u32) -> Result<SharedMemory, Error> {
        SharedMemory::of(self.map(name), size_of::<T>() * entries.max(1) as usize)
            .map_err(|source| Error::Map { name: name.into(), source })
    }

    /// Loads a copy of a program that has its own settings and filters.
    pub fn instance(
        &self,
        name: &str,
        settings: &Settings,
        filter: Option<&Filter>,
        attach_type_id: Option<u32>,
    ) -> Result<OwnedFd, Error> {
        let mut settings = Box::new(settings.clone());
        let mut contents = Vec::new();
        if let Some(filter) = filter {
            settings.features |= feature::FILTER;
            contents.push((TESTS, filter.tests.as_bytes()));
            contents.push((TRANSITIONS, filter.transitions.as_bytes()));
        }
        contents.push((SETTINGS, settings.as_bytes()));

        let mut own_maps = HashMap::new();
        for (name, bytes) in contents.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            let mut definition = self.template.object.maps[name].clone();
            definition.set_max_entries(bytes.len() as u32 / definition.value_size());
            own_maps.insert(name, create(name, definition, bytes, &self.footprint)?);
        }
        let program = self.load_program(name, |name| own_maps.get(name), attach_type_id)?;
        self.footprint.add_program(program.as_fd());
        Ok(program)
    }

    /// A program that runs those of an array, and the array. They hold nothing of this capture's.
    pub fn dispatcher(&self, footprint: &Footprint) -> Result<(OwnedFd, MapData), Error> {
        let callees = create(CALLEES, self.template.object.maps[CALLEES].clone(), &[], footprint)?;
        let program = self.load_program("tl_dispatch", |_| Some(&callees), None)?;
        footprint.add_program(program.as_fd());
        Ok((program, callees))
    }

    fn load_program<'a>(
        &self,
        name: &str,
        own_map: impl Fn(&str) -> Option<&'a MapData>,
        attach_type_id: Option<u32>,
    ) -> Result<OwnedFd, Error> {
        let Template { object, map_names, btf } = &*self.template;
        let program = &object.programs[name];
        let mut function = object.functions[&program.function_key()].clone();
        for instruction in function
            .instructions
            .iter_mut()
            .filter(|instruction| instruction.code == LOAD_IMMEDIATE_64)
        {
            if [BPF_PSEUDO_MAP_FD, BPF_PSEUDO_MAP_VALUE].contains(&instruction.src_reg().into()) {
                let name = &map_names[instruction.imm as usize];
                let map = own_map(name).map_or_else(|| self.map(name), |map| map.fd().as_fd());
                instruction.imm = map.as_raw_fd();
            }
        }

        let kind = match program.section {
            ProgramSection::TracePoint => bpf_prog_type::BPF_PROG_TYPE_TRACEPOINT,
            ProgramSection::RawTracePoint => bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT,
            ProgramSection::BtfTracePoint => bpf_prog_type::BPF_PROG_TYPE_TRACING,
            ProgramSection::PerfEvent => bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT,
            _ => bpf_prog_type::BPF_PROG_TYPE_KPROBE,
        };
        let (function, license, btf) = (&function, &program.license, btf.as_fd());
        let program = bpf::Program { function, license, kind, btf, attach_type_id };
        bpf::load_program(&program, &mut []).map_err(|source| Error::Load {
            name: name.into(),
            verifier: verifier_complaint(&program),
            source,
        })
    }

    pub fn kernel_log(&self, settings: &Settings) -> Option<KernelLog> {
        if !log::log_enabled!(log::Level::Debug) {
            return None;
        }
        // aya-log finds its map through any program that uses it.
        let program = self.instance("tl_new_task", settings, None, None).ok()?;
        EbpfLogger::init_from_id(bpf::program_info(program.as_fd()).ok()?.id)
            .inspect_err(|error| log::debug!("the programs' own log needs CAP_SYS_ADMIN: {error}"))
            .ok()
    }
}

/// A map, frozen if it has contents.
fn create(
    name: &str,
    definition: Map,
    contents: &[u8],
    footprint: &Footprint,
) -> Result<MapData, Error> {
    let failed = |source| Error::Map { name: name.into(), source };
    let map = MapData::create(definition, name, None).map_err(|error| match error {
        MapError::CreateError { io_error, .. } => failed(io_error),
        other => failed(io::Error::other(other)),
    })?;
    if !contents.is_empty() {
        bpf::set_elements(map.fd().as_fd(), 0, contents).map_err(failed)?;
        bpf::freeze(map.fd().as_fd()).map_err(failed)?;
    }
    footprint.add_map(map.fd().as_fd());
    Ok(map)
}

/// The end of the verifier's log, where it says what it objects to; more of it under `-v`.
fn verifier_complaint(program: &bpf::Program) -> String {
    let mut log = vec![0; (1 << 24) - 1];
    let _ = bpf::load_program(program, &mut log);
    let log = String::from_utf8_lossy(until_nul(&log));
    let lines: Vec<_> = log.lines().collect();
    let shown = if log::log_enabled!(log::Level::Debug) { 60 } else { 4 };
    lines[lines.len().saturating_sub(shown)..].iter().map(|line| format!("\n  {line}")).collect()
}
