//! Adds to records what only the local host can tell.

pub mod ended;
mod lookups;
pub mod paths;
pub mod pointees;
pub mod rate_limit;
pub mod reread;
mod unread_links;
