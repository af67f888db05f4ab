//! The embedded eBPF object: its maps, made once, and any number of instances of its programs.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use aya::maps::{MapData, MapError};
use aya_log::EbpfLogger;
use aya_obj::btf::BtfFeatures;
use aya_obj::generated::{BPF_PSEUDO_MAP_FD, BPF_PSEUDO_MAP_VALUE, bpf_prog_type};
use aya_obj::{Map, ProgramSection};
use tripline_common::settings::{Settings, feature};
use tripline_common::shared::BUFFERS_PER_CPU;
use zerocopy::IntoBytes;

use super::{Error, KernelLog};
use crate::model::budget::Budget;
use crate::model::filter::Filter;
use crate::model::plan::PlannedEvent;
use crate::model::record::until_nul;
use crate::sys::bpf;

static ELF: &[u8] = aya::include_bytes_aligned!("../../../agent-ebpf/tripline.bpf.o");

/// Each instance replaces these maps with its own.
const SETTINGS: &str = ".rodata.settings";
const TESTS: &str = "TESTS";
const TRANSITIONS: &str = "TRANSITIONS";

/// The opcode that loads a map's address.
const LOAD_IMMEDIATE_64: u8 = 0x18;

pub struct Object {
    object: aya_obj::Object,
    maps: HashMap<String, MapData>,
    btf: OwnedFd,
}

impl Object {
    pub fn load(
        possible_cpus: u32,
        planned: &[PlannedEvent],
        variables: u32,
        looks_up: bool,
        budget: &Budget,
    ) -> Result<Self, Error> {
        let events = planned.len() as u32;
        let mut object = aya_obj::Object::parse(ELF).map_err(io::Error::other)?;
        let log_level = [if log::log_enabled!(log::Level::Debug) { u8::MAX } else { 0 }];
        (object.patch_map_data([("AYA_LOG_LEVEL", (&log_level[..], true))].into()))
            .map_err(io::Error::other)?;

        let mut maps = HashMap::new();
        for (name, definition) in &mut object.maps {
            super::budget::shape(name, definition, budget, events);
            definition.set_max_entries(match name.as_str() {
                "CPUS" | "RINGS" => possible_cpus,
                "BUFFERS" => possible_cpus * BUFFERS_PER_CPU,
                "WALKS" if looks_up => possible_cpus * BUFFERS_PER_CPU,
                "COUNTERS" => possible_cpus * events.max(1),
                "VARIABLES" => variables,
                "REQUESTERS" => super::synthetic::requesters(planned),
                "DOORBELL" => rustix::param::page_size() as u32,
                _ => {
                    super::probe::map_len(name, planned).unwrap_or(definition.max_entries().max(1))
                }
            });
            maps.insert(name.clone(), create(name, definition.clone(), definition.data())?);
        }

        let sections = object.functions.keys().map(|&(section, _)| section).collect();
        let definitions = std::mem::take(&mut object.maps);
        let located = (definitions.iter())
            .map(|(name, map)| (name.as_str(), maps[name].fd().as_fd().as_raw_fd(), map));
        object.relocate_maps(located, &sections).map_err(io::Error::other)?;
        object.relocate_calls(&sections).map_err(io::Error::other)?;
        object.maps = definitions;

        // What Linux 5.10 understands: functions, global ones too, and data sections.
        let features = BtfFeatures::new(true, true, true, false, false, false, false, false);
        let btf = object.fixup_and_sanitize_btf(&features).map_err(io::Error::other)?;
        let btf =
            bpf::load_btf(&btf.map(|it| it.to_bytes()).unwrap_or_default()).map_err(|source| {
                Error::Load { name: "types".into(), verifier: String::new(), source }
            })?;
        Ok(Self { object, maps, btf })
    }

    pub fn map(&self, name: &str) -> BorrowedFd<'_> {
        self.maps[name].fd().as_fd()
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

        let program = &self.object.programs[name];
        let mut function = self.object.functions[&program.function_key()].clone();
        let mut own_maps = Vec::new();
        for (name, bytes) in contents.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            let mut definition = self.object.maps[name].clone();
            definition.set_max_entries(bytes.len() as u32 / definition.value_size());
            let map = create(name, definition, bytes)?;
            for instruction in &mut function.instructions {
                let source = u32::from(instruction.src_reg());
                if instruction.code == LOAD_IMMEDIATE_64
                    && [BPF_PSEUDO_MAP_FD, BPF_PSEUDO_MAP_VALUE].contains(&source)
                    && instruction.imm == self.map(name).as_raw_fd()
                {
                    instruction.imm = map.fd().as_fd().as_raw_fd();
                }
            }
            own_maps.push(map);
        }

        let kind = match program.section {
            ProgramSection::TracePoint => bpf_prog_type::BPF_PROG_TYPE_TRACEPOINT,
            ProgramSection::RawTracePoint => bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT,
            ProgramSection::BtfTracePoint => bpf_prog_type::BPF_PROG_TYPE_TRACING,
            ProgramSection::PerfEvent => bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT,
            _ => bpf_prog_type::BPF_PROG_TYPE_KPROBE,
        };
        let (function, license, btf) = (&function, &program.license, self.btf.as_fd());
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
fn create(name: &str, definition: Map, contents: &[u8]) -> Result<MapData, Error> {
    let failed = |source| Error::Map { name: name.into(), source };
    let value_size = definition.value_size() as usize;
    let map = MapData::create(definition, name, None).map_err(|error| match error {
        MapError::CreateError { io_error, .. } => failed(io_error),
        other => failed(io::Error::other(other)),
    })?;
    if !contents.is_empty() {
        for (index, value) in (0..).zip(contents.chunks_exact(value_size)) {
            bpf::set_element(map.fd().as_fd(), index, value).map_err(failed)?;
        }
        bpf::freeze(map.fd().as_fd()).map_err(failed)?;
    }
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
