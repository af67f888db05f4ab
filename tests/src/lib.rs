//! Support for the end-to-end tests and the benchmark.

mod binaries;
mod fixture;
pub mod fuzz;
pub mod guest;
pub mod lseek;
mod process;
mod sequence;
pub mod service;
mod stream;

pub use binaries::{builder, peer_path, perf, tripline, tripline_path, workload, workload_path};
pub use fixture::fixture;
pub use process::{Finished, Run, Running, wait_until};
pub use rustix::process::Signal;
pub use sequence::Sequences;
pub use stream::Stream;
