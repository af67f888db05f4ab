//! A probe as a capture attaches it.

use std::fs::File;
use std::sync::Arc;

use tripline_common::probe::Probe as ProbeSettings;
use tripline_stream::model::catalog::EventType;

use crate::perf::request::Request;
use crate::spec::event::{EventSpec, Selection};
use crate::spec::scope::Scope;

/// In a probe's `config`: the bit that asks for the kernel's return probe, and where the offset of
/// a USDT semaphore starts.
pub const KERNEL_RETURN: u64 = 1;
pub const SEMAPHORE_SHIFT: u32 = 32;

#[derive(Clone, Debug)]
pub struct PlannedProbe {
    /// The instructions to probe, in the order in which they are placed.
    pub sites: Vec<(Request, ProbeSettings)>,
    /// This is set for a function whose tail calls can be seen to return only in its callers.
    pub return_sites: Option<Box<LaterReturnSites>>,
    /// This is `None` for a probe in the kernel.
    pub file: Option<Arc<File>>,
    pub versions: Option<Arc<dyn Versions>>,
}

/// The files that take the place of a probed one, as at an upgrade.
pub trait Versions: std::fmt::Debug + Send + Sync {
    fn path(&self) -> &std::path::Path;

    /// Opens the file that a program would load if it started now.
    fn current(&self) -> Option<File>;

    /// Resolves the probe in the current file, and fails unless it has the same fields there.
    fn resolve(&self) -> Result<PlannedProbe, String>;
}

#[derive(Clone, Debug)]
pub struct LaterReturnSites {
    pub like: Request,
    /// The settings for a call, and for the instruction after it.
    pub settings: [ProbeSettings; 2],
    /// Makes those two requests, like that one, for a return address in a process.
    pub find: fn(&Request, u32, u64) -> Option<[Request; 2]>,
}

impl PlannedProbe {
    pub fn uses_kernel_return(&self) -> bool {
        self.sites.iter().any(|(request, _)| request.attr.config & KERNEL_RETURN != 0)
    }
}

impl super::ResolvedProbe {
    /// Plans the probe for a capture of these selections.
    pub fn plan(
        &self,
        spec: &EventSpec,
        scope: &Scope,
        selections: &[Selection],
    ) -> (EventType, PlannedProbe) {
        // If the function's entry is probed too, that probe gives the notices for both.
        let entry = spec.source.at_return(false).filter(|_| spec.source.is_return_probe());
        let mut others = selections.iter().flat_map(|selection| &selection.events);
        if !others.any(|other| Some(&other.source) == entry.as_ref()) {
            self.announce(spec.label());
        }
        let ty = EventType { name: spec.label().into(), kind: self.kind(), fields: self.fields() };
        (ty, PlannedProbe { versions: self.versions(spec, scope), ..self.source() })
    }
}
