//! Asks the running kernel for the name of one address, which takes microseconds. Listing all its
//! symbols takes it a twentieth of a second, during which the rings would fill.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use tripline_common::shared::Naming;

use super::{Capture, Error};
use crate::sys::bpf;
use crate::sys::mapping::SharedMemory;

/// A capture's symbolizers share their memory, so one thread should have them all.
pub struct BpfSymbolizer {
    program: OwnedFd,
    naming: SharedMemory,
}

impl Capture {
    /// A symbolizer, unless this kernel lacks `bpf_snprintf`.
    pub fn kernel_symbolizer(&self) -> Result<Option<BpfSymbolizer>, Error> {
        if !self.kernel.formats_text {
            return Ok(None);
        }
        let program = self.object.instance("tl_name_address", &self.settings, None, None)?;
        Ok(Some(BpfSymbolizer { program, naming: self.object.mmap::<Naming>("NAMING", 1)? }))
    }
}

impl BpfSymbolizer {
    /// The address's name, as `%pS` prints it.
    pub fn name(&self, address: u64) -> Option<String> {
        self.naming.word(offset_of!(Naming, address)).store(address, SeqCst);
        let len = bpf::run(self.program.as_fd(), None).ok()?.checked_sub(1)? as usize;
        let (start, mut text) = (offset_of!(Naming, text), Vec::new());
        self.naming.copy_to(start..size_of::<Naming>().min(start + len), &mut text);
        String::from_utf8(text).ok()
    }
}
