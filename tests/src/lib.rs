//! Support for the end-to-end tests and the benchmark.

mod binaries;

mod fixture;

pub mod lseek;

mod process;

mod stream;

pub use binaries::{tripline, tripline_path, workload, workload_path};
pub use fixture::fixture;
pub use process::{Finished, Run, Running, wait_until};
pub use rustix::process::Signal;
pub use stream::Stream;
