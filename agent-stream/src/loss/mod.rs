//! Loss accounting: for each event, `hits = filtered + emitted + lost`.
//!
//! [`LossAccount`] puts a live capture's counts together, and says where each comes from.
//! [`counter::StreamCounter`] counts any stream, or a part of one, from its own records.

mod account;
pub mod counter;

pub use self::account::LossAccount;
pub use crate::model::counts::{Cause, EventCounts, Gap, Summary};
