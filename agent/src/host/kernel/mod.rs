//! The running kernel: its features, types, symbols, PMUs, tracepoints and security policy.

pub mod btf;
mod btf_names;
pub mod features;
pub mod kallsyms;
pub mod pmu;
pub mod policy;
pub mod tracefs;
