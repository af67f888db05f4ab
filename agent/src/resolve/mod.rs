//! From what the user typed to what the kernel needs.

pub mod tracepoint;

pub mod counter;
