//! Other processes: their threads, mappings and memory, and the commands that the agent launches.

pub mod consumers;
pub mod launch;
pub mod mapped;
pub mod memory;
pub mod setuid;
pub mod threads;
