//! Where each process has each watched variable, and its last value there.

use std::io;

use aya::maps::{HashMap, Map, MapData};
use tripline_common::watchpoint::{MAX_LEN, VariableKey, WatchedVariable};
use zerocopy::{IntoBytes, transmute};

use crate::capture::loader::object::MapSize;
use crate::capture::sampler::{Sampler, SamplerScope};
use crate::capture::{Capture, Error};
use crate::host::process::memory::ProcessMemory;
use crate::host::process::threads::Lineage;
use crate::perf::Request;
use crate::plan::resolve::watchpoint::{PlannedWatchpoint, slots};
use crate::spec::event::Access;

/// How many pairs of a process and a watchpoint there can be. A child past it is reported as
/// disarmed.
const MAX_VARIABLES: u32 = 1 << 14;

pub fn map_size() -> MapSize {
    MapSize::new("VARIABLES", MAX_VARIABLES)
}

/// The programs' table of variables.
pub struct Variables {
    table: HashMap<MapData, [u8; size_of::<VariableKey>()], [u8; size_of::<WatchedVariable>()]>,
    ends_at_exec: bool,
}

impl Variables {
    /// Watches a variable in one process, and in the threads and children that it starts.
    pub fn arm(
        &mut self,
        sampler: &mut Sampler,
        whole: &Request,
        lineage: Lineage,
        address: u64,
        serial: u64,
    ) -> Result<(), Error> {
        let whole = whole.clone().with(|attr| {
            attr.set_inherit(1);
            attr.set_remove_on_exec(self.ends_at_exec.into());
        });
        sampler.open(&requests(&whole, address)?, SamplerScope::Process(lineage.clone()))?;
        let variable = WatchedVariable { serial, ..read(&whole, lineage.pid, address)? };
        self.set(sampler.number, lineage.pid, variable, aya_obj::generated::BPF_ANY)?;
        // From here on, `tl_watch_fork` makes each child's entry.
        for pid in lineage.newcomers() {
            if let Ok(variable) = read(&whole, pid, address) {
                self.set(sampler.number, pid, variable, aya_obj::generated::BPF_ANY)?;
            }
        }
        sampler.enable()
    }

    /// The next hit in each process then has no `old`, rather than one from before a blind time.
    pub fn forget_values(&mut self, event: u16) {
        for (key, value) in Vec::from_iter(self.table.iter().flatten()) {
            let (key, variable): (VariableKey, WatchedVariable) =
                (transmute!(key), transmute!(value));
            if key.event == u32::from(event) {
                let unknown = WatchedVariable { known: 0, ..variable };
                let _ = self.set(event, key.pid, unknown, aya_obj::generated::BPF_EXIST);
            }
        }
    }

    fn set(
        &mut self,
        event: u16,
        pid: u32,
        variable: WatchedVariable,
        flags: u32,
    ) -> io::Result<()> {
        let key: [u8; size_of::<VariableKey>()] =
            transmute!(VariableKey { pid, event: event.into() });
        let value: [u8; size_of::<WatchedVariable>()] = transmute!(variable);
        self.table.insert(key, value, flags.into()).map_err(io::Error::other)
    }
}

/// How many bytes of the variable a hit records.
pub fn value_len(request: &Request) -> usize {
    let is_code = request.attr.bp_type == Access::Execute as u32;
    if is_code { 0 } else { request.attr.bp_len.min(MAX_LEN as u64) as usize }
}

fn read(request: &Request, pid: u32, address: u64) -> Result<WatchedVariable, Error> {
    let mut variable = WatchedVariable { address, known: 1, ..WatchedVariable::default() };
    let value = &mut variable.value.as_mut_bytes()[..value_len(request)];
    (ProcessMemory::of(pid).and_then(|memory| memory.read(address, value)))
        .map_err(|source| Error::Unreadable { event: request.event.clone(), address, source })?;
    Ok(variable)
}

/// One request for each debug register that the variable needs at this address.
pub fn requests(whole: &Request, address: u64) -> Result<Vec<Request>, Error> {
    let slots = match value_len(whole) {
        0 => vec![(address, whole.attr.bp_len)],
        _ => slots(address, whole.attr.bp_len)?,
    };
    let request = |slot| whole.clone().with(|attr| (attr.bp_addr, attr.bp_len) = slot);
    Ok(slots.into_iter().map(request).collect())
}

impl Capture {
    /// Gives a watchpoint by address its first `old`, unless nothing is there yet or it has been
    /// hit.
    pub(super) fn seed(
        &self,
        number: u16,
        watchpoint: &PlannedWatchpoint,
        pid: u32,
    ) -> Result<(), Error> {
        if let Ok(variable) = read(&watchpoint.request, pid, watchpoint.request.attr.bp_addr) {
            let _ = self.variables()?.set(number, pid, variable, aya_obj::generated::BPF_NOEXIST);
        }
        Ok(())
    }

    pub(super) fn variables(&self) -> Result<Variables, Error> {
        let map = MapData::from_fd(self.object.map("VARIABLES").try_clone_to_owned()?);
        let table =
            map.and_then(|map| HashMap::try_from(Map::HashMap(map))).map_err(io::Error::other)?;
        Ok(Variables { table, ends_at_exec: self.kernel.removes_on_exec })
    }
}
