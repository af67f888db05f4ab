//! The planner: from the events and filters that the user typed to what the kernel needs.
//!
//! [`resolve`] looks each event up on the host, with one module for each kind of source. The result
//! becomes events to attach in [`tracing`], or counters in [`counting`]. The other modules each plan
//! one feature of a capture, and [`capture`] puts them together.

pub mod aggregation;
pub mod capture;
pub mod counting;
pub mod detail;
pub mod event;
pub mod flight;
pub mod metrics;
pub mod paths;
pub mod request;
pub mod resolve;
pub mod selection;
pub mod spans;
pub mod tracing;
