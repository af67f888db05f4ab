//! What the agent and its eBPF programs must agree on.
#![cfg_attr(not(test), no_std)]

pub mod arm64;
pub mod budget;
pub mod filter;
pub mod lookup;
pub mod probe;
pub mod record;
pub mod settings;
pub mod shared;
pub mod span;
pub mod watchpoint;
