//! The plain types that cross a stage's boundary.

pub mod catalog;
pub mod mapping;
pub mod record;
pub mod scrub;
pub mod span;
pub mod stream;
pub mod subject;
pub mod synthetic;
pub mod task_field;
