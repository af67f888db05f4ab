//! The maps that a capture's programs share. The agent sizes those declared with no entries.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuHashMap, PerfEventByteArray, RingBuf};
use tripline_common::aggregation::{AggregationStep, Histogram, SeriesKey};
use tripline_common::filter::{Test, Transitions};
use tripline_common::lookup::{PathWalk, TableSample};
use tripline_common::probe::{CallFrame, CallKey, OpenCalls, ReturnSiteTable, TailCall};
use tripline_common::shared::{Buffer, CpuState, EventCounters, Naming, Translation, task};
use tripline_common::span::Requester;
use tripline_common::watchpoint::{HeapObject, MAX_HEAP_WATCHPOINTS, VariableKey, WatchedVariable};

#[map]
pub static CPUS: Array<CpuState> = Array::with_max_entries(0, BPF_F_MMAPABLE);
/// Every CPU's batch, then every CPU's first spare, and so on.
#[map]
pub static BUFFERS: Array<Buffer> = Array::with_max_entries(0, BPF_F_MMAPABLE);
#[map]
pub static COUNTERS: Array<EventCounters> = Array::with_max_entries(0, BPF_F_MMAPABLE);
/// By event: the time up to which it has used up its rate.
#[map]
pub static RATE_LIMITS: Array<u64> = Array::with_max_entries(0, 0);
#[map]
pub static STEPS: Array<AggregationStep> = Array::with_max_entries(0, 0);
/// The agent adds room for labels to these keys, and to a start.
#[map]
pub static COUNTS: PerCpuHashMap<SeriesKey, u64> = PerCpuHashMap::with_max_entries(0, 0);
#[map]
pub static HISTOGRAMS: PerCpuHashMap<SeriesKey, Histogram> = PerCpuHashMap::with_max_entries(0, 0);
#[map]
pub static STARTS: HashMap<u64, u64> = HashMap::with_max_entries(0, 0);
/// Whether any start has found no room in `STARTS`.
#[map]
pub static OVERFLOWED: Array<u64> = Array::with_max_entries(1, 0);
/// Who asked for each block request, by the address of its bio or of the request.
#[map]
pub static REQUESTERS: LruHashMap<u64, Requester> = LruHashMap::with_max_entries(0, 0);
#[map]
pub static RINGS: PerfEventByteArray = PerfEventByteArray::new(0);
/// The agent sets its size to one page.
#[map]
pub static DOORBELL: RingBuf = RingBuf::with_byte_size(0, 0);
#[map]
pub static TASKS: Array<[u8; task::PER_ENTRY as usize]> =
    Array::with_max_entries(task::LIMIT / task::PER_ENTRY, BPF_F_MMAPABLE);
#[map]
pub static TRANSLATION: Array<Translation> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static NAMING: Array<Naming> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SAMPLE: Array<TableSample> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// One for each buffer, if files are looked up.
#[map]
pub static WALKS: Array<PathWalk> = Array::with_max_entries(0, 0);
#[map]
pub static TESTS: Array<Test> = Array::with_max_entries(0, 0);
#[map]
pub static TRANSITIONS: Array<Transitions> = Array::with_max_entries(0, 0);
#[map]
pub static VARIABLES: HashMap<VariableKey, WatchedVariable> = HashMap::with_max_entries(0, 0);
#[map]
pub static HEAP_OBJECTS: Array<HeapObject> =
    Array::with_max_entries(MAX_HEAP_WATCHPOINTS as u32, BPF_F_MMAPABLE);
/// Calls that never return are the least recently used.
#[map]
pub static TAIL_CALLS: LruHashMap<CallKey, TailCall> = LruHashMap::with_max_entries(0, 0);
#[map]
pub static DISPLACED_CALLS: LruHashMap<CallKey, TailCall> = LruHashMap::with_max_entries(0, 0);
#[map]
pub static FRAMES: LruHashMap<CallKey, CallFrame> = LruHashMap::with_max_entries(0, 0);
#[map]
pub static OPEN_CALLS: LruHashMap<CallKey, OpenCalls> = LruHashMap::with_max_entries(0, 0);
#[map]
pub static RETURN_SITES: Array<ReturnSiteTable> = Array::with_max_entries(0, BPF_F_MMAPABLE);

/// A map as a helper takes it.
#[inline(always)]
pub fn raw<T>(map: &'static T) -> *mut c_void {
    core::ptr::from_ref(map).cast_mut().cast()
}
