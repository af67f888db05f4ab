//! The plain types that cross a stage's boundary.

pub mod books;

pub mod budget;

pub mod c_type;

pub mod catalog;

pub mod filter;
pub mod perf_data;

pub mod plan;

pub mod record;

pub mod span;

pub mod scrub;

pub mod tally;

pub mod varint;

pub mod stream;

pub mod spec;

pub mod scope;

pub mod sources;

pub mod variable;
