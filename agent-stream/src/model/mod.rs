//! The plain types that cross a stage's boundary.

pub mod catalog;
pub(crate) mod counts;
pub mod mapping;
pub mod record;
pub mod span;
pub mod stream;
pub mod subject;
pub mod synthetic;
pub mod task_field;
