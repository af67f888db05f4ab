//! System calls and mappings: the only `unsafe` code in the agent.

pub mod perf;

pub mod process;

pub mod ptrace;
