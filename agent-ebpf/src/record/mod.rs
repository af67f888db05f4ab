//! Builds a record: its draft, the filter that tests it, and the sections that follow its payload.

pub mod details;
pub mod draft;
pub mod filter;
pub mod frame_pointers;
pub mod paths;
pub mod stack;
pub mod strings;
