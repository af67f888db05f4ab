//! The ends of a stream: one module for each output format.

mod cache;
pub mod flamegraph;
pub mod folded;
pub mod gaps;
pub mod json;
mod lines;
#[cfg(test)]
mod lines_tests;
pub mod otlp;
pub mod perf_data;
pub mod perfetto;
pub mod prometheus;
mod protobuf;
mod stacks;
pub mod summary;
pub mod table;
pub mod text;
mod weight;
pub mod write_behind;
