//! Tripline's agent. `docs/architecture.md` maps these modules.

pub mod aggregate;

pub mod capture;

pub mod cmd;

pub mod decode;

pub mod enrich;

pub mod filter;

pub mod host;

pub mod merge;

pub mod model;

pub mod recording;

pub mod resolve;

pub mod service;

pub mod session;

pub mod sink;

pub mod spans;

#[allow(unsafe_code)]
pub mod sys;

pub mod open;

pub mod spec;

pub mod launch;

pub mod diagnose;

pub mod count;
