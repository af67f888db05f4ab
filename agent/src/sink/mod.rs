//! The ends of a stream: one module for each output format.

mod cache;
pub mod flamegraph;
pub mod folded;
pub mod json;
mod lines;
#[cfg(test)]
mod lines_tests;
pub mod otlp;
pub mod perf_data;
pub mod perfetto;
pub mod prometheus;
mod protobuf;
mod stack_tree;
pub mod summary;
pub mod table;
pub mod text;
pub mod write_behind;
