//! Adds to records what only the local host can tell.

pub mod stacks;
