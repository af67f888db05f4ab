//! The account of every hit.

pub mod tally;

pub use crate::model::counts::{Cause, EventCounts, Gap, Summary};
