//! From what the user typed to what the kernel needs.

pub mod counter;
pub mod probe;
mod symbol;
pub mod tracepoint;
pub mod variable;
pub mod watchpoint;
