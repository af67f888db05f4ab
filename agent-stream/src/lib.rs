//! Reads, decodes, filters, analyses and exports Tripline's streams of events.
//!
//! The crate needs no privileges and never asks the host about an event: all that it knows comes
//! from the stream, so a recording reads the same on any machine.
//!
//! # Terms
//!
//! - An **event** is something that can be traced, such as a tracepoint or a watchpoint. A **hit**
//!   is one occurrence of it, and a [`Record`] holds one hit, gap or span.
//! - A **gap** ([`Gap`]) is an interval in which an event's hits are, or may be, missing. It is a
//!   record too, so that it is seen where it happened.
//! - A **watermark** is a time before which no more records can arrive. The [`merge`] of the CPUs'
//!   records releases only what is older, and that proves the order.
//! - The **catalog** ([`Catalog`]) describes the events and their fields. It is all that is needed
//!   to decode a record.
//! - A **block** ([`Block`]) is a run of records in time order, with the frames of their stacks.
//! - A **stream** is a catalog, then blocks, then a [`Summary`] that accounts for every hit.
//! - A **sink** ([`Sink`]) consumes a stream.
//!
//! # The way of a record
//!
//! | to | use |
//! |---|---|
//! | read or write a file | [`recording::Reader`], [`recording::Writer`] |
//! | keep some events, tasks or times | [`select::Selector`], which runs a [`filter`] |
//! | read a field | [`decode::value`] |
//! | pair hits into spans | [`spans`] |
//! | print or export | [`output::OutputFormat`]; [`output`] says how to add a format |
//!
//! This is `examples/top_values.rs`:
//!
//! ```no_run
#![doc = include_str!("../examples/top_values.rs")]
//! ```
//!
//! [`Record`]: model::record::Record
//! [`Gap`]: loss::Gap
//! [`Catalog`]: model::catalog::Catalog
//! [`Block`]: model::stream::Block
//! [`Summary`]: loss::Summary
//! [`Sink`]: model::stream::Sink
#![cfg_attr(all(clippy, not(test)), warn(unused_crate_dependencies))]

pub mod decode;
pub mod filter;
pub mod loss;
pub mod merge;
pub mod model;
pub mod output;
pub mod perf_format;
pub mod recording;
pub mod select;
pub mod spans;
pub mod suggest;
mod wire;
mod worker_pool;
