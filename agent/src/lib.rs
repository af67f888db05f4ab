//! Tripline's agent. `docs/architecture.md` maps these modules.
#![cfg_attr(all(clippy, not(test)), warn(unused_crate_dependencies))]

pub mod capture;
pub mod cli;
pub mod diagnose;
pub mod enrich;
pub mod host;
pub mod options;
pub mod perf;
pub mod plan;
pub mod service;
pub mod session;
pub mod spec;
pub mod stacks;
pub mod stat;
#[allow(unsafe_code)]
pub mod sys;
pub mod workload;
