//! Adds to records what only the local host can tell.

pub mod pointees;

pub mod stacks;
