//! A capture's whole plan: its events, its spans and metrics, and how the kernel and the agent
//! share the work.

use std::sync::Arc;

use anyhow::Result;

use super::aggregation::Aggregation;
use super::detail::Detail;
use super::event::PlannedEvent;
use super::request::CaptureRequest;
use super::spans::{self, Spans};
use super::{metrics, tracing};

pub struct CapturePlan {
    pub events: Vec<PlannedEvent>,
    pub spans: Spans,
    pub metrics: Option<Arc<metrics::MetricsPlan>>,
    /// Whether the kernel makes the metrics. If not, the agent makes them from the stream.
    pub has_metrics_in_kernel: bool,
    pub aggregation: Aggregation,
    /// The agent applies the rate limit, since something before its outputs needs every hit.
    pub is_limited_by_agent: bool,
}

impl CapturePlan {
    /// Plans a request, and adds to it the details that its other options imply.
    pub fn new(request: &mut CaptureRequest) -> Result<Self> {
        let has_paths = !request.paths.is_empty();
        request.details.extend(has_paths.then_some(Detail::Path));
        let mut events = tracing::plan(request)?;
        let spans = spans::plan(request, &mut events)?;
        let plan_metrics =
            |wanted| metrics::MetricsPlan::new(wanted, &events, has_paths).map(Arc::new);
        let metrics = request.metrics.as_ref().map(plan_metrics).transpose()?;
        let mut aggregation = metrics.as_ref().and_then(|metrics| metrics.for_kernel(&events));
        let has_metrics_in_kernel = aggregation.is_some();
        let needs_stream = metrics.is_some() && !has_metrics_in_kernel;
        if needs_stream {
            events.iter_mut().for_each(|event| event.span.is_held = false);
        }
        if !spans.followed.is_empty() {
            metrics::follow(aggregation.get_or_insert_default(), &spans.followed, &events)?;
        }
        if let Some(aggregation) = &mut aggregation {
            aggregation.min_duration = request.min_duration;
        }
        let is_limited_by_agent = needs_stream
            || request.has_flight_recorder
            || has_paths
            || metrics.is_some() && spans.is_chosen_by_agent;
        let aggregation = aggregation.unwrap_or_default();
        Ok(Self { events, spans, metrics, has_metrics_in_kernel, aggregation, is_limited_by_agent })
    }
}
