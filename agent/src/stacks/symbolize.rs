//! Symbolizes stacks of addresses into frames, and caches the result for each stack and address.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;
use tripline_stream::model::stream::Frame;

use super::EXACT;
use super::address_space::AddressSpace;
use super::kernel::KernelSymbols;
use super::missing::NoSymbols;
use super::module::{MAX_INLINED, Modules};

/// Past this many bytes the caches start again.
const MAX_MEMORY: usize = 16 << 20;
/// They also start again after this many nanoseconds, or short-lived processes would fill them in
/// any long capture.
const MAX_AGE: u64 = 30_000_000_000;
const ENTRY_MEMORY: usize = 64;
/// These prefixes mark the kernel's functions between an event and its program, which are left out.
const TRACING_FUNCTIONS: [&str; 4] = ["bpf_prog_", "bpf_trace_run", "__bpf_trace_", "__traceiter_"];

/// Whose addresses a stack holds.
#[derive(Clone, Copy)]
pub enum StackDomain<'a> {
    Kernel,
    User(&'a AddressSpace),
}

impl StackDomain<'_> {
    fn id(self) -> u64 {
        match self {
            Self::Kernel => u64::MAX >> 1,
            Self::User(space) => space.id,
        }
    }
}

struct CachedFrame {
    frame: Arc<Frame>,
    /// The last block that used it, and its index there.
    block: u64,
    index: u32,
}

pub struct Symbolizer {
    pub modules: Modules,
    kernel: KernelSymbols,
    slots: Vec<CachedFrame>,
    /// Maps a domain, an address and whether that is exact to indexes into `slots`. An address has
    /// several frames where calls were inlined.
    addresses: HashMap<(u64, u64, bool), SmallVec<[u32; 4]>>,
    /// Maps a domain and a whole stack to indexes into `slots`.
    stacks: HashMap<Box<[u8]>, Box<[u32]>>,
    key: Vec<u8>,
    memory: usize,
    /// The time at which the caches were last emptied.
    since: u64,
    /// The time at which the current block starts.
    pub now: u64,
    block: u64,
    block_frames: Vec<Arc<Frame>>,
}

impl Symbolizer {
    pub fn new(kernel: KernelSymbols, unwinds: bool) -> Self {
        Self {
            modules: Modules::new(unwinds),
            kernel,
            slots: vec![],
            addresses: HashMap::default(),
            stacks: HashMap::default(),
            key: vec![],
            memory: 0,
            since: 0,
            now: 0,
            block: 1,
            block_frames: vec![],
        }
    }

    /// Appends the index of each of a stack's frames in the current block. Addresses are return
    /// addresses, but for the first if it is `exact`.
    pub fn symbolize(
        &mut self,
        domain: StackDomain,
        stack: &[u8],
        exact: bool,
        indexes: &mut Vec<u32>,
    ) {
        self.key.clear();
        self.key.extend_from_slice(&(domain.id() << 1 | u64::from(exact)).to_ne_bytes());
        self.key.extend_from_slice(stack);
        let slots = match self.stacks.get(self.key.as_slice()) {
            Some(slots) => slots,
            None => {
                let slots = self.symbolize_stack(domain, stack, exact);
                self.memory += ENTRY_MEMORY + self.key.len() + size_of_val(&*slots);
                self.stacks.entry(self.key.as_slice().into()).or_insert(slots)
            }
        };
        indexes.extend(slots.iter().map(|&slot| {
            let slot = &mut self.slots[slot as usize];
            if slot.block != self.block {
                (slot.block, slot.index) = (self.block, self.block_frames.len() as u32);
                self.block_frames.push(slot.frame.clone());
            }
            slot.index
        }));
    }

    /// Ends the current block, and gives the frames that its indexes mean.
    pub fn finish_block(&mut self) -> Vec<Arc<Frame>> {
        self.block += 1;
        std::mem::take(&mut self.block_frames)
    }

    fn symbolize_stack(&mut self, domain: StackDomain, stack: &[u8], exact: bool) -> Box<[u32]> {
        if self.memory > MAX_MEMORY || self.now.saturating_sub(self.since) > MAX_AGE {
            self.slots.clear();
            self.addresses.clear();
            self.stacks.clear();
            (self.memory, self.since) = (0, self.now);
        }
        let mut slots = vec![];
        for (depth, &word) in stack.as_chunks().0.iter().enumerate() {
            let (mut ip, mut exact) = (u64::from_ne_bytes(word), exact && depth == 0);
            if let StackDomain::User(space) = domain {
                if ip & EXACT != 0 && space.region_at(ip & !EXACT).is_some() {
                    (ip, exact) = (ip & !EXACT, true);
                } else if ip < 4096 && depth > 0 {
                    // The kernel followed a register that was no frame pointer.
                    break;
                }
            }
            slots.extend(self.symbolize_address(domain, ip, exact));
        }
        let is_tracing = |&&slot: &&u32| {
            let frame = &self.slots[slot as usize].frame;
            let name = frame.symbol.as_deref().unwrap_or_default();
            frame.kernel && TRACING_FUNCTIONS.iter().any(|prefix| name.starts_with(prefix))
        };
        let leading = slots.iter().take(5).rposition(|slot| is_tracing(&slot));
        slots[leading.map_or(0, |last| last + 1)..].into()
    }

    fn symbolize_address(
        &mut self,
        domain: StackDomain,
        ip: u64,
        exact: bool,
    ) -> SmallVec<[u32; 4]> {
        let key = (domain.id(), ip, exact);
        if let Some(slots) = self.addresses.get(&key) {
            return slots.clone();
        }
        // A return address can be the first of another line or function, so the byte before it is
        // looked up.
        let past = u64::from(!exact && ip > 0);
        let frames = match domain {
            StackDomain::Kernel => vec![self.kernel.frame(ip, past)],
            StackDomain::User(space) => self.user_frames(space, ip, past),
        };
        let first = self.slots.len() as u32;
        for frame in frames {
            let texts = [&frame.symbol, &frame.module, &frame.file].into_iter().flatten();
            self.memory +=
                ENTRY_MEMORY + size_of::<Frame>() + texts.map(String::len).sum::<usize>();
            self.slots.push(CachedFrame { frame: frame.into(), block: 0, index: 0 });
        }
        self.addresses.entry(key).or_insert((first..self.slots.len() as u32).collect()).clone()
    }

    fn user_frames(&mut self, space: &AddressSpace, ip: u64, past: u64) -> Vec<Frame> {
        let mut unnamed = Frame { ip, offset: ip, ..Frame::default() };
        let Some(region) = space.region_at(ip - past) else { return vec![unnamed] };
        let offset = region.mapping.offset_of(ip - past);
        unnamed.module = Some(region.mapping.path.to_string_lossy().into_owned());
        unnamed.offset = offset.wrapping_add(past);
        unnamed.file_offset = Some(unnamed.offset);
        unnamed.build_id = region.origin.build_id().into();
        let Some(module) = self.modules.of(region) else { return vec![unnamed] };
        match module.address_of(offset) {
            Some(address) => {
                let frames = module.frames(address, past, unnamed);
                if frames.len() > MAX_INLINED {
                    self.modules.warnings.note(&region.mapping.path, NoSymbols::TooManyInlined);
                }
                frames
            }
            // A loader maps a file's whole span first, and the kernel may reuse the holes unannounced.
            None => vec![Frame { ip, offset: ip, ..Frame::default() }],
        }
    }
}
