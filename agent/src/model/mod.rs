//! The plain types that cross a stage's boundary.

pub mod books;
pub mod budget;
pub mod c_type;
pub mod catalog;
pub mod filter;
pub mod generic;
pub mod perf_data;
pub mod plan;
pub mod record;
pub mod request;
pub mod scope;
pub mod scrub;
pub mod sources;
pub mod span;
pub mod spec;
pub mod stream;
pub mod subject;
pub mod synthetic;
pub mod tally;
pub mod task_field;
pub mod variable;
pub mod varint;
