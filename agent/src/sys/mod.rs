//! System calls and mappings: the only `unsafe` code in the agent.

pub mod bpf;
pub mod bpf_probe;
pub mod closer;
pub mod detached;
pub mod heap;
pub mod mapping;
pub mod perf;
pub mod preemption;
pub mod process;
pub mod ptrace;
pub mod readiness;
pub mod ring;
pub mod signals;
pub mod task;
