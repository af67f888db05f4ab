//! The reasons why a frame cannot be symbolized although its program has symbols.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum NoSymbols {
    #[error("it was removed or replaced before it could be opened")]
    Gone,
    #[error("it was written to, perhaps after it had been mapped")]
    Rewritten,
    #[error("no descriptor was free for it; raise the limit on open files")]
    NoDescriptor,
    #[error("its filesystem does not answer")]
    Hung,
    #[error("no process could be started to read it from its filesystem")]
    NoReader,
    #[error("it is too large for the memory that is available")]
    TooLarge,
    #[error("it is damaged or unreadable")]
    Damaged,
    #[error("its mappings were missed, or it had gone before they could be read")]
    NoMappings,
    #[error("it has more code mappings than are kept")]
    TooManyMappings,
    #[error("it has more inlined calls at one address than are kept")]
    TooManyInlined,
}

/// Warns once of each cause, at the first frame that it leaves without a name.
#[derive(Default)]
pub struct Warnings(Vec<NoSymbols>);

impl Warnings {
    pub fn note(&mut self, subject: impl Debug, cause: NoSymbols) {
        if !self.0.contains(&cause) {
            self.0.push(cause);
            log::warn!("frames in {subject:?} lack names, and others may for this cause: {cause}");
        }
    }
}
