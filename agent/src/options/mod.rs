//! The options that commands share with each other and with the service's configuration file.

mod analysis;
mod capture;
mod events;
pub mod flight;
mod scope;
#[cfg(test)]
mod tests;
pub mod values;

pub use analysis::AnalysisArgs;
pub use capture::CaptureArgs;
pub use events::{EventArgs, selects};
pub use scope::{CpuList, ScopeArgs};

/// Bad usage that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);
