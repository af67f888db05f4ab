//! Opens the file behind a mapping as soon as it is mapped, so that its frames can be symbolized
//! after the process or the file's name has gone.

mod local;
mod protocol;
mod reader;
mod remote;

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tripline_stream::model::mapping::Mapping;

pub use self::local::{FileVersion, HeldFile, MappingOrigin};
use self::local::{LocalFiles, VDSO, own_vdso};
use self::remote::{Readers, RemoteFile};
use super::missing::NoSymbols;
use crate::host::files::locality::{Locality, LocalityCache};

/// The file behind a mapping.
#[derive(Clone)]
pub enum Backing {
    Local(Arc<HeldFile>),
    /// A local file that is not open, which may still be found when it is needed.
    Unopened,
    Remote(Arc<RemoteFile>),
    Lost(NoSymbols),
    /// No file is behind it.
    Nothing,
}

pub struct HeldFiles {
    vdso: Option<Arc<HeldFile>>,
    local: LocalFiles,
    /// The files that another tool's recording names by build id.
    by_build_id: HashMap<Vec<u8>, Weak<HeldFile>>,
    localities: LocalityCache,
    readers: Readers,
}

impl HeldFiles {
    pub fn new() -> Self {
        let (by_build_id, localities, readers) = Default::default();
        let vdso = own_vdso().map(Arc::new);
        Self { vdso, local: LocalFiles::new(), by_build_id, localities, readers }
    }

    pub fn hold(&mut self, mapping: &Mapping, origin: &MappingOrigin) -> Backing {
        if !origin.build_id().is_empty() {
            let known = self.by_build_id.entry(origin.build_id().into()).or_default();
            let open = || HeldFile::open(mapping, origin).ok().map(Arc::new);
            let Some(file) = known.upgrade().or_else(open) else { return Backing::Unopened };
            *known = Arc::downgrade(&file);
            return Backing::Local(file);
        }
        if mapping.inode == 0 {
            // A 32-bit process, whose addresses are low, has another vDSO than the agent's.
            let is_vdso = matches!(origin, MappingOrigin::Live { .. })
                && mapping.path.as_os_str() == VDSO
                && mapping.range.start > u32::MAX.into();
            return self.vdso.clone().filter(|_| is_vdso).map_or(Backing::Nothing, Backing::Local);
        }
        if let Some(file) = self.local.get(mapping) {
            return Backing::Local(file);
        }
        // The copy of the vDSO is a memfd, and so on the kernel's own mount for shared memory.
        let is_in_memory =
            self.vdso.as_ref().is_some_and(|vdso| vdso.version.device == mapping.device);
        if !is_in_memory && let &MappingOrigin::Live { tid, at } = origin {
            match self.localities.of(tid, mapping) {
                Locality::Local => {}
                Locality::Remote => {
                    return self
                        .readers
                        .hold(mapping, tid, at)
                        .map_or_else(Backing::Lost, Backing::Remote);
                }
                Locality::Unreachable => return Backing::Lost(NoSymbols::Gone),
            }
        }
        self.local.open(mapping, origin).map_or(Backing::Unopened, Backing::Local)
    }
}
