//! From what the user typed to what the kernel needs.

pub mod tracepoint;

pub mod counter;

mod symbol;

pub mod variable;

pub mod probe;

pub mod watch;
