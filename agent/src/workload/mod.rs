//! The launched command or the attached processes, as `trace`, `record`, `stat` and the service see
//! them: how a command is stopped at its start, and what ends a run.

pub mod ending;
pub mod entry;
pub mod signals;
pub mod targets;
