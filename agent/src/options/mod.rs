//! The options that commands share with each other and with the service's configuration file.

mod analysis;
mod capture;
mod events;
mod flight;
mod scope;
#[cfg(test)]
mod tests;
pub mod values;

pub use analysis::AnalysisArgs;
pub use capture::CaptureArgs;
pub use events::EventArgs;
pub use flight::FlightArgs;
pub use scope::{CpuList, ScopeArgs};

pub use crate::spec::Usage;
