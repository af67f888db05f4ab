//! Paths on this host: symbolic links, mounts, patterns, and whether a filesystem can hang.

pub mod links;
pub mod locality;
pub mod mounts;
pub mod path_pattern;
