//! Counting, for `stat`, `doctor` and the service.
//!
//! [`Counting`] opens the rows that `plan::counting` resolves, as groups in [`counters`]. A monitor
//! reopens those that the kernel ends. [`run`] drives the `stat` command, whose readings pass
//! through `results` and `derived` to [`print`]. [`cumulative`] keeps the service's totals.

pub mod counters;
mod counting;
pub mod cumulative;
mod derived;
mod execs;
mod monitor;
mod orphans;
pub mod print;
pub mod results;
pub mod run;
#[cfg(test)]
mod tests;

pub use self::counting::Counting;
