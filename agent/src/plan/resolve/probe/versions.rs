//! Finds a probe again in the file that has taken the place of the one probed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tripline_stream::model::catalog::Field;

use super::locate::LocatedFile;
use super::user::Probed;
use super::{Error, ResolvedProbe, locate, planned, resolve_in};
use crate::host::process::mapped::Root;
use crate::spec::event::{EventSpec, SourceSpec};
use crate::spec::scope::Scope;

#[derive(Debug)]
struct FileVersions {
    spec: EventSpec,
    typed: String,
    /// The path as it was typed, since a link on the way may change, or where a bare name was found.
    path: PathBuf,
    root: Option<Arc<Root>>,
    fields: Vec<Field>,
}

impl ResolvedProbe {
    /// This is `None` for a probe in the kernel.
    pub fn versions(&self, spec: &EventSpec, scope: &Scope) -> Option<Arc<dyn planned::Versions>> {
        let (SourceSpec::Uprobe { path: typed, .. } | SourceSpec::Usdt { path: typed, .. }) =
            &spec.source
        else {
            return None;
        };
        let given = std::path::absolute(typed).ok().filter(|_| typed.contains('/'));
        Some(Arc::new(FileVersions {
            spec: spec.clone(),
            typed: typed.clone(),
            path: given.unwrap_or(self.probed.as_ref()?.path.clone()),
            root: locate::root(scope).map(Arc::new),
            fields: self.fields(),
        }))
    }
}

impl FileVersions {
    fn locate(&self, typed: &str) -> Result<(File, PathBuf), Error> {
        let root = self.root.as_deref();
        let at_path = locate::unloaded(&self.path.to_string_lossy(), root, None);
        // A library's next version has another name.
        at_path.or_else(|_| locate::unloaded(typed, root, None))
    }
}

impl planned::Versions for FileVersions {
    fn path(&self) -> &Path {
        &self.path
    }

    fn current(&self) -> Option<File> {
        self.locate(&self.typed).ok().map(|(file, _)| file)
    }

    fn resolve(&self) -> Result<planned::PlannedProbe, String> {
        let open = |typed: &str| {
            let (file, path) = self.locate(typed)?;
            Probed::new(LocatedFile { file, path, root: None, warning: None }, self.root.as_deref())
        };
        match resolve_in(&self.spec, None, open).map_err(|error| error.to_string())? {
            Some(probe) if probe.fields() == self.fields => Ok(probe.source()),
            _ => Err("its fields have changed".into()),
        }
    }
}
