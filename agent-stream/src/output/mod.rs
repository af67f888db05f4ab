//! The sinks that write a stream out: one module for each format.
//!
//! # Adding an output
//!
//! 1. Write a module with a function `new` that returns a [`Sink`]. A format that writes each
//!    record as it comes implements `lines::RecordLayout`, as `perfetto` does. It gets fields and
//!    `--with` details from [`crate::decode::visit`], or as a tree through a `visitor::Visitor`.
//!    A format that adds up stacks needs only a function that draws them, as in `folded`.
//! 2. Add a variant to [`OutputFormat`], and an arm to [`OutputFormat::sink`]. The command line
//!    takes the value of `--format`, and its help, from the variant.

mod cache;
mod document;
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
mod table;
pub mod text;
mod visitor;
mod weight;
pub mod write_behind;

use std::io::{self, Write};

use self::summary::Summarizer;
use crate::model::catalog::Catalog;
use crate::model::stream::Sink;

/// The values of `--format`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    strum::EnumIter,
    strum::EnumMessage,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "kebab-case")]
pub enum OutputFormat {
    /// One aligned line for each event
    Text,
    /// JSON Lines
    Json,
    /// Counts, rates and percentiles, at the end
    Summary,
    /// One line for each distinct stack, with its weight
    Folded,
    /// The stacks as an SVG file
    Flamegraph,
    /// A trace for the Perfetto viewer
    Perfetto,
    /// A file for perf script and perf report
    PerfData,
}

impl OutputFormat {
    /// Whether it is another tool's format, and so has no place for the event counts.
    pub fn is_export(self) -> bool {
        !matches!(self, Self::Text | Self::Json | Self::Summary)
    }

    pub fn is_binary(self) -> bool {
        matches!(self, Self::Perfetto | Self::PerfData)
    }

    /// Writes the format's opening to `out`. For a summary by fields, use [`Summarizer`].
    pub fn sink(
        self,
        catalog: &Catalog,
        out: impl Write + Send + 'static,
        colour: bool,
    ) -> io::Result<Box<dyn Sink>> {
        let sink: Box<dyn Sink> = match self {
            Self::Text => Box::new(text::new(catalog, out, colour)?),
            Self::Json => Box::new(json::new(catalog, out)?),
            Self::Summary => Box::new(
                Summarizer::new(catalog, &[], &[]).map_err(io::Error::other)?.into_sink(out),
            ),
            Self::Folded => Box::new(folded::new(catalog, out)?),
            Self::Flamegraph => Box::new(flamegraph::new(catalog, out)?),
            Self::Perfetto => Box::new(perfetto::new(catalog, out)?),
            Self::PerfData => Box::new(perf_data::new(catalog, out)?),
        };
        Ok(if self.is_export() { gaps::with_warning(sink) } else { sink })
    }
}
