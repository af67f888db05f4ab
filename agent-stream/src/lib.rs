//! Reads, decodes, filters, analyses and exports a stream of events.

pub mod decode;
pub mod filter;
pub mod loss;
pub mod merge;
pub mod model;
pub mod output;
pub mod perf_format;
pub mod recording;
pub mod spans;
pub mod suggest;
pub mod varint;
pub mod worker_pool;
