//! Runs many captures' programs from few of a tracepoint's slots.
//!
//! `perf_event_attach_bpf_prog` allows a tracepoint 64 programs, for the whole host. The first few
//! captures attach their own, which costs least. The others are tail calls from a dispatcher.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use aya::maps::MapData;

use super::footprint::Footprint;
use crate::capture::{Capture, Error};
use crate::perf;
use crate::perf::Request;
use crate::sys::bpf;

const DIRECT_CAPTURES: usize = 4;

static TRACEPOINTS: Mutex<Vec<TracepointUsers>> = Mutex::new(Vec::new());

struct TracepointUsers {
    id: u64,
    /// Each stands for a capture whose programs are attached directly.
    direct: Vec<Weak<()>>,
    dispatchers: Vec<Weak<Dispatcher>>,
}

struct Dispatcher {
    program: OwnedFd,
    event: OwnedFd,
    callees: MapData,
    /// A bit for each entry of `callees`.
    taken: AtomicU32,
    _footprint: Footprint,
}

/// A program's place in a dispatcher, until this is dropped.
struct DispatchSlot {
    dispatcher: Arc<Dispatcher>,
    index: u32,
}

impl DispatchSlot {
    fn claim(dispatcher: Arc<Dispatcher>) -> Option<Self> {
        let index = dispatcher.taken.load(SeqCst).trailing_ones();
        dispatcher.taken.fetch_or(1u32.checked_shl(index)?, SeqCst);
        Some(Self { dispatcher, index })
    }
}

impl Drop for DispatchSlot {
    fn drop(&mut self) {
        let callees = bpf::RawMap::new(self.dispatcher.callees.fd().as_fd());
        let _ = callees.and_then(|callees| callees.remove(&self.index.to_ne_bytes()));
        self.dispatcher.taken.fetch_and(!(1 << self.index), SeqCst);
    }
}

/// One capture's hold on tracepoints.
#[derive(Default)]
pub struct Dispatched {
    capture: Arc<()>,
    entries: Vec<DispatchSlot>,
}

/// The program runs for every task and CPU whatever the event covers, so that stays disabled.
fn attach(program: &OwnedFd, request: &Request) -> Result<OwnedFd, Error> {
    let event = perf::open(request)?;
    let attached = event.set_bpf(program.as_fd());
    attached.map_err(|source| Error::Attach { event: request.event.clone(), source })?;
    Ok(event.into())
}

impl Capture {
    /// Returns the program against which the kernel counts this one's skipped runs.
    pub(crate) fn link_through_perf(
        &mut self,
        program: OwnedFd,
        request: &Request,
    ) -> Result<OwnedFd, Error> {
        let mut all = TRACEPOINTS.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain_mut(|users| {
            users.dispatchers.retain(|dispatcher| dispatcher.strong_count() > 0);
            users.direct.retain(|capture| capture.strong_count() > 0);
            !users.direct.is_empty() || !users.dispatchers.is_empty()
        });
        let id = request.attr.config;
        let position = all.iter().position(|users| users.id == id).unwrap_or_else(|| {
            all.push(TracepointUsers { id, direct: Vec::new(), dispatchers: Vec::new() });
            all.len() - 1
        });
        let tracepoint = &mut all[position];
        let own = Arc::downgrade(&self.dispatched.capture);
        tracepoint.direct.retain(|capture| !capture.ptr_eq(&own));
        if tracepoint.direct.len() < DIRECT_CAPTURES {
            tracepoint.direct.push(own);
        } else {
            match self.dispatch(&program, request, &mut tracepoint.dispatchers) {
                Ok(dispatcher) => return Ok(dispatcher),
                // On arm64, `bpf_jit_supports_subprog_tailcalls` is true only from Linux 6.0.
                Err(error) => log::debug!("{} takes a slot of its own: {error}", request.event),
            }
        }
        self.slow_links.0.push(attach(&program, request)?);
        Ok(program)
    }

    fn dispatch(
        &mut self,
        program: &OwnedFd,
        request: &Request,
        dispatchers: &mut Vec<Weak<Dispatcher>>,
    ) -> Result<OwnedFd, Error> {
        let entry = match dispatchers
            .iter()
            .find_map(|dispatcher| DispatchSlot::claim(dispatcher.upgrade()?))
        {
            Some(entry) => entry,
            None => {
                let _footprint = Footprint::default();
                let (program, callees) = self.object.dispatcher(&_footprint)?;
                let (event, taken) = (attach(&program, request)?, 1.into());
                let dispatcher =
                    Arc::new(Dispatcher { program, event, callees, taken, _footprint });
                dispatchers.push(Arc::downgrade(&dispatcher));
                DispatchSlot { dispatcher, index: 0 }
            }
        };
        let Dispatcher { program: caller, event, callees, .. } = &*entry.dispatcher;
        // Only the last close is slow, and this leaves that to whoever closes the slow links.
        self.slow_links.0.push(event.try_clone()?);
        let caller = caller.try_clone()?;
        bpf::set_elements(callees.fd().as_fd(), entry.index, &program.as_raw_fd().to_ne_bytes())?;
        self.dispatched.entries.push(entry);
        Ok(caller)
    }
}
