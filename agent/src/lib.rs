//! Tripline's agent. `docs/architecture.md` maps these modules.

pub mod aggregate;
pub mod capture;
pub mod cmd;
pub mod count;
pub mod counting;
pub mod crew;
pub mod decode;
pub mod diagnose;
pub mod enrich;
pub mod filter;
pub mod host;
pub mod launch;
pub mod merge;
pub mod model;
pub mod on_demand;
pub mod open;
pub mod options;
pub mod recording;
pub mod resolve;
pub mod service;
pub mod session;
pub mod sink;
pub mod spans;
pub mod spec;
#[allow(unsafe_code)]
pub mod sys;
