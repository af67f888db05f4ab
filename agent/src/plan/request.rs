//! What a capture is asked to do.

use std::time::Duration;

use super::detail::Detail;
use super::metrics::MetricsRequest;
use crate::host::files::path_pattern::PathPattern;
use crate::spec::event::{CallGraph, Rate, Selection};
use crate::spec::scope::Scope;

pub const DEFAULT_QUEUE_SIZE: u64 = 32 << 20;

/// Everything that decides what a capture emits.
#[derive(Clone, Debug)]
pub struct CaptureRequest {
    pub selections: Vec<Selection>,
    /// Each of these filters applies to all events that have its fields.
    pub global_filters: Vec<String>,
    pub spans: Vec<tripline_stream::spans::Spec>,
    /// The stream is stored, so any events that pair by themselves may be paired later.
    pub is_recorded: bool,
    /// No span shorter than this many nanoseconds is shown.
    pub min_duration: u64,
    /// A flight recorder needs every hit, whatever the rate limit.
    pub has_flight_recorder: bool,
    pub scope: Scope,
    pub details: Vec<Detail>,
    /// The call graph and the rate apply to the events that have none of their own.
    pub call_graph: CallGraph,
    pub rate: Option<Rate>,
    /// If there are any, system calls on other paths are filtered.
    pub paths: Vec<PathPattern>,
    pub ring_size: Option<usize>,
    pub queue_size: usize,
    pub queue_debug: u8,
    /// How long events may gather before they are collected. In a flood it is a few times longer.
    pub pace: Duration,
    /// The collector's longest sleep. A program that the kernel skips wakes nobody, so the collector
    /// has to poll for such skips.
    pub heartbeat: Duration,
    /// For each event, the most hits a second that are recorded.
    pub rate_limit: Option<u32>,
    pub metrics: Option<MetricsRequest>,
}
