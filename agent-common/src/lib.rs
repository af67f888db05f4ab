//! What the agent and its eBPF programs must agree on.
//!
//! A *hit* is one occurrence of an event in scope. A *gap* is an interval in which an event's hits
//! are, or may be, missing from the stream.
#![cfg_attr(not(test), no_std)]

pub mod aggregation;
pub mod arm64;
pub mod filter;
pub mod lookup;
pub mod loss;
pub mod probe;
pub mod rate_limit;
pub mod record;
pub mod settings;
pub mod shared;
pub mod span;
pub mod watchpoint;

pub use zerocopy::FromBytes;
